"""The tiny random models of llama.cpp's test-llama-archs, and what each must do."""

import itertools
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from lookup_cli.base.drafts import ROOT, Draft, Source
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.events import Token
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Op
from lookup_cli.llama.context import Context
from lookup_cli.llama.exactness import TOKEN_BY_TOKEN
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import SUPPORTED_VERSION, llama
from lookup_cli.llama.native_context import (
    ggml,
    graph_nodes,
    ignores_outputs,
    memory_kind,
    small_graph,
)
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.basics import from_llama_cpp, requantized, steady_model
from tests.rig.stepping import stepping

LIBRARIES = Path(llama.llama_cpp._lib._name).parent
SAMPLING = Sampling(seed=1, temperature=1, top_k=0, top_p=1, min_p=0, ignore_eos=True)
PROMPTS = [np.random.default_rng(n).integers(3, 100, n, np.int32) for n in (90, 20, 3)]
LENGTH = 14
# Between them, these have all the `graph_facts` of the others.
DISTINCT = """bloom-dense clover_moe-moe cogvlm-dense deepseek32-moe deepseek4-moe deepseek41-moe
    dots3note-moe flint-moe gemma2-dense gemma4-dense glm5-next-moe hy_v4-moe inkling2-moe
    mamba-dense metis16-moe minimax-m3-moe zaya1-moe""".split()  # noqa: SIM905
# llama.cpp runs these models' sparse or unusual attention, or their indexers.
INEXACT = """deepseek32-moe deepseek4-moe deepseek41-moe dots3note-moe glm-dsa-moe glm5-next-moe grok-moe
    hy_v4-moe inkling2-moe kimi-k31-moe mistral-large4-moe qwen4exp-moe""".split()  # noqa: SIM905


def write_models(folder, pattern=""):
    """Write the architectures whose names match, and return their files."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [_maker(), "--seed", "1", "--out", folder, *(["--arch", pattern] if pattern else [])]
    subprocess.run(command, env={"LD_LIBRARY_PATH": LIBRARIES}, capture_output=True, check=True)
    return sorted(folder.glob("*.gguf"))


def _maker():
    """Compile test-llama-archs against the installed library, which takes 15 seconds, once."""
    source = from_llama_cpp("source")
    program = source / f"test-llama-archs-{SUPPORTED_VERSION}"
    with FileLock(source / "lock"):
        if not program.exists():
            files = [
                "tests/test-llama-archs.cpp",
                *(f"common/{n}.cpp" for n in ("common", "log", "json")),
            ]
            folders = [f"-I{name}" for name in ("common", "include", "ggml/include", "vendor")]
            # Without the functions that it never calls, it needs no more of llama.cpp's sources.
            pruning = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
            linking = [f"-L{LIBRARIES}", "-lllama", "-lggml", "-lggml-base", "-o", "unfinished"]
            command = [os.environ.get("CXX", "c++"), "-std=c++17", *files, *folders, *pruning]
            subprocess.run([*command, *linking], cwd=source, check=True)
            (source / "unfinished").rename(program)
    return program


class Drafter:
    """It knows the answer. Its drafts are right for a while, and then wrong.

    In a tree the right branch comes second, so that its cells do not lie where they would alone.
    """

    def __init__(self, truth, *, has_branches):
        self._truth, self._has_branches, self._done = truth, has_branches, 0
        self._depths = itertools.cycle((3, 0, 5, 1))

    def sync(self, tokens):
        self._done = 0

    def propose(self, limits):
        right, draft = self._truth[self._done :][: next(self._depths)], Draft(16)
        branches = [[*right, 101, 102]]
        if right and self._has_branches and limits.max_branches > 1:
            branches.insert(0, [right[0] ^ 1, 103])
        for branch in branches:
            parent = ROOT
            for token in branch[: min(limits.max_depth, limits.max_nodes - draft.size)]:
                parent = draft.add(token, parent, Source.CONTEXT)
        return draft

    def commit(self, tokens, rows):
        self._done += len(tokens)


def begin(model, prompt, drafter=None):
    request = Request(prompt=prompt, max_tokens=LENGTH, sampling=SAMPLING, num_logprobs=2)
    session = Session(model, Speculation(spec_type="none"), DraftFiles())
    generation = session.generate(request, drafters=drafter and DrafterPool(lambda: drafter))
    generation.start()
    return generation


def scored(generation):
    """Each token with its log probabilities, which show a change in any bit of the logits."""
    return [(event.id, event.logprobs) for event in generation if isinstance(event, Token)]


def fresh(model, prompt, drafter=None):
    model.reserve(0, 0)
    model.core.call(model.kv.clear)
    generation = begin(model, prompt, drafter)
    return scored(generation), generation.answer


def check_answers(path, *, is_exact):
    """Every way of running the model gives what plain decoding gives on one thread.

    A model that is not exact must say so. Its logits may differ a little, and its tokens may not.
    """

    def assert_same(found, expected):
        assert [token for token, _ in found] == [token for token, _ in expected]
        assert found == expected or not is_exact

    alone = steady_model(path, Engine(threads=1))
    plain = [fresh(alone, prompt)[0] for prompt in PROMPTS]
    assert (alone.kv.context.exactness.why_inexact(8) is None) == is_exact
    truths = [[token for token, _ in answer] for answer in plain]
    next_turn = np.array([*PROMPTS[0], *truths[0], 7, 8, 9], np.int32)
    plain_next_turn = fresh(alone, next_turn)[0]

    for engine in (Engine(threads=1), Engine(threads=3, packing="none", ubatch_size=16)):
        model = steady_model(path, replace(engine, parallel=len(PROMPTS)))
        for has_branches in (False, True):
            found, answer = fresh(model, PROMPTS[0], Drafter(truths[0], has_branches=has_branches))
            assert_same(found, plain[0])
            assert answer.figures.num_accepted >= 3

        copies_cells = model.kv.context.copies_cells  # Sparse caches are not stored.
        turn = begin(model, next_turn)
        assert_same(scored(turn), plain_next_turn)
        assert turn.answer.n_evaluated < 20 or not copies_cells

        model.reserve_parallel(len(PROMPTS))
        model.core.call(model.kv.clear)
        with stepping(model) as stepper:
            drafters = [Drafter(truths[0], has_branches=True), None, None]
            batch = [begin(model, *pair) for pair in zip(PROMPTS, drafters, strict=True)]
            stepper.until_done(*batch)
        assert max(map(len, stepper.batches)) > 1 or not copies_cells
        for generation, expected in zip(batch, plain, strict=True):
            assert_same(scored(generation), expected)

        caching = replace(engine, prompt_cache=f"cache-{engine.threads}")
        for is_stored in (False, True):
            model = steady_model(path, caching)
            found, answer = fresh(model, PROMPTS[0])
            model.disk.flush()
            assert_same(found, plain[0])
            assert (answer.n_evaluated < 40) == (is_stored and copies_cells)


def distance_to_llama_cpp(path):
    """Return the logits' relative error for the median token. Some tokens choose other experts."""
    logits = []
    for engine in (Engine(threads=1, kernels="own"), Engine(threads=1, kernels="llama")):
        context, tokens = Context(GgufModel(path, engine), engine, 256, 1), PROMPTS[0][:48].tolist()
        context.decode(tokens[:20], range(20), 0)
        logits.append(context.decode(tokens[20:], range(20, 48), 28).astype(np.float64))
    errors = np.linalg.norm(logits[0] - logits[1], axis=1) / np.linalg.norm(logits[1], axis=1)
    return np.median(errors)


def check_model(path, weights):
    """`weights` is F32, or a type of file that llama-quantize makes."""
    if weights != "F32":
        path = requantized(path, Path(path.name), weights, in_f32=b"ple_norm")
    # Quantized, the two sides round their activations in different blocks.
    assert distance_to_llama_cpp(path) < (2e-3 if weights == "F32" else 5e-2)
    check_answers(path, is_exact=path.stem not in INEXACT)


def graph_facts(path):
    """What sets a model's graph apart, as far as our kernels and the engine can tell."""
    engine = Engine(threads=1)
    context = Context(GgufModel(path, engine), engine, 256, 1)
    facts = {memory_kind(context.handle), ignores_outputs(small_graph(context.handle))}
    for node in graph_nodes(context.handle, 9, 1):
        fact = [ggml.op_name(node.op)]
        if node.op == Op.FLASH_ATTN_EXT:
            keys, values = node.source(1), node.source(2)
            fact += [hook.runs(node), node.ne[2] < 9, keys.root.address == values.root.address]
            fact += [keys.ne[0] == values.ne[0], keys.ne[3] > 1, bool(values.root.claim)]
            fact += [bool(node.src[4]), *map(bool, node.op_params[1:3])]  # Sinks, ALiBi, a cap.
        elif node.op in (Op.MUL_MAT, Op.MUL_MAT_ID):
            matrix = node.source(0)
            fact += [hook.runs(node), bool(matrix.view_src), matrix.ne[2] > 1]
            fact += [matrix.ne[0] % 32 > 0]
        elif node.op == Op.GATED_DELTA_NET:
            fact += [hook.runs(node)]
        elif fact[0] in TOKEN_BY_TOKEN and not fact[0].startswith(b"SSM"):
            continue
        facts.add(tuple(fact))
    return facts
