"""Heads with random weights beside llama-server: the same drafts, and the time of a block."""

import argparse
import contextlib
import itertools
import re
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
from clients import running
from harness import ROOT, print_machine, print_markdown, spread

from cache_formats.support.files import user_cache_folder
from lookup_cli.api import Model
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.models.convert import write_gguf
from lookup_cli.spec import loop
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.settings import Speculation

sys.path.append(str(ROOT / "tests"))
import tiny_heads
import tiny_models
import weights

# The published shapes of Qwen3-4B and of z-lab/Qwen3-4B-DFlash-b16.
QWEN3_4B = tiny_models.Shape(2560, 9728, 32, 8, 128, layers=36)
VOCABULARY, TARGET_LAYERS, BLOCK = 151_936, (2, 10, 18, 26, 34), 16
PROMPT, ANSWER, ROUNDS, CHAIN = 64, 9, 3, 3


def same_drafts(peer: Path) -> None:
    rows = []
    for name, write in tiny_heads.PAIRS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            main, head = write()
            for path in filter(None, (main, head)):
                _untie(path)
            kind, file = f"draft-{name.split()[0]}", head and str(head)
            chain = Speculation(spec_type=kind, draft_model=file, draft_n_max=CHAIN)
            rows.append([name, *_compared(peer, main, chain)])
    print_markdown(["head", "our chains", "that llama-server verified too", "accepted"], rows)


def _untie(path: Path) -> None:
    """The tests' models give most tokens a logit of 0, and the programs break ties differently."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name in ("output.weight", "token_embd.weight"):
            rows = tensor.data
            is_zero, ramp = ~rows.any(axis=1), np.arange(len(rows), dtype=np.float32)
            rows[is_zero] = np.outer(ramp * 1e-5, rows[is_zero.argmin()])[is_zero]


def _compared(peer: Path, main: Path, chain: Speculation) -> tuple[int, int, int]:
    """Both run llama.cpp's kernels. Its server picks a token before it drafts, so we get that."""
    prompts = np.random.default_rng(0).choice(tiny_heads.LETTERS, (8, 20)).tolist()
    flags = ["-m", main, "-np", 1, "--spec-type", chain.spec_type, "--spec-draft-n-max", CHAIN]
    flags += ["-md", chain.draft_model] if chain.draft_model else []
    # Its checkpoints split a prompt, which changes what its EAGLE-3 drafts for a hybrid model.
    flags += ["-t", 1, "-c", 512, "--ctx-checkpoints", 0, "-v", "--log-file", "log"]
    # A bias keeps both main models to the letters.
    bias = dict.fromkeys(tiny_heads.LETTERS.tolist(), 50)
    body = {"n_predict": 45, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    body["logit_bias"] = list(bias.items())
    replies, logs = [], []
    # A server pairs the first token of a prompt with the last MTP state of the request before.
    for prompt in prompts:
        with running("env", "LLAMA_BATCH_DEBUG=2", peer, *flags) as (_, http):
            replies.append(http.post("/completion", json=body | {"prompt": prompt}).json())
            time.sleep(0.2)  # Its log is written by a thread of its own.
        logs.append(Path("log").read_text(errors="replace").split("processing task, is_child")[1])
    session = Session(LoadedModel(main, Engine(kernels="llama", threads=1)), chain, DraftFiles())
    steps, verify, counts = [], loop.verify, np.zeros(3, int)

    def noting(drafter: Any, target: Any, proposal: Any, *rest: Any) -> Any:
        start, draft = target.kv.length - 1, proposal.draft
        tokens = [target.kv.pending[-1], *draft.tokens[: draft.size].tolist()]
        steps.append(
            (list(enumerate(tokens, start)), step := verify(drafter, target, proposal, *rest))
        )
        return step

    for prompt, reply, log in zip(prompts, replies, logs, strict=True):
        found = re.findall(r"id = +(\d+) .*?pos = +(\d+)", log, re.DOTALL)
        theirs, sampling = [(int(at), int(token)) for token, at in found], Sampling(temperature=0)
        request = Request(prompt=np.array(prompt + reply["tokens"][:1], np.int32), max_tokens=40)
        steps.clear()
        with patch.object(loop, "verify", noting):
            session.generate(replace(request, sampling=sampling, logit_bias=bias)).finish()
        text = prompt + reply["tokens"]
        for batch, step in steps:
            if text[batch[0][0] + 1 :][: len(step.tokens)] != step.tokens:
                break  # A near tie in the main model has fallen the other way.
            if len(batch) > CHAIN:
                is_there = any(theirs[n : n + len(batch)] == batch for n in range(len(theirs)))
                counts += 1, is_there, len(step.accepted_sources)
    return tuple(counts.tolist())


def _write(writer: gguf.GGUFWriter, tensors: dict[str, list[int]], kind: str) -> None:
    """A matrix repeats a few random rows, which costs a step the same and is quick to write."""
    for name, (*rows, width) in tensors.items():
        if not rows:
            writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
            continue
        own = "Q6_K" if name == "token_embd" else kind
        values = np.random.default_rng(len(name)).normal(0, 0.02, (61, width)).astype(np.float32)
        some = weights.quantized(values, own).view(np.int8)
        whole = np.resize(some, (rows[0], some.size // len(values)))
        writer.add_tensor(f"{name}.weight", whole, (rows[0], width), weights.TYPES[own])
    write_gguf(writer)


def random_pair() -> tuple[Path, Path]:
    main, head = (user_cache_folder() / f"random-qwen3-4b{end}.gguf" for end in ("", "-dflash"))
    if not head.exists():
        writer, shape = gguf.GGUFWriter(main, "qwen3"), QWEN3_4B
        tiny_models.add_shape(writer, "qwen3", shape, 512, shape.layers)
        tiny_models.add_bytes(writer, VOCABULARY - 259, "", (), ())
        tensors = {"token_embd": [VOCABULARY, shape.width], "output_norm": [shape.width]}
        for layer, block in enumerate(tiny_models.unusual_blocks(shape)["qwen3"]):
            tensors |= tiny_models.in_layer(layer, block)
        _write(writer, tensors, "Q4_K")
        writer, shape = gguf.GGUFWriter(head, "dflash"), replace(shape, layers=5)
        tiny_models.add_bytes(writer, VOCABULARY - 259, "", (), ())
        tensors = tiny_heads.block_head(writer, "dflash", shape, TARGET_LAYERS, VOCABULARY, BLOCK)
        _write(writer, tensors, "Q8_0")
    return main, head


def timings(peer: Path) -> None:
    """Each side answers with blocks of two lengths, and plainly. The sides take turns."""
    (main, head), prompt = random_pair(), list(range(100, 100 + PROMPT))
    model, greedy = Model(main), Sampling(temperature=0, ignore_eos=True)
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True}
    rows, plain = [], (1.0, 1.0)
    for length in (0, 7, BLOCK - 1):
        way = Speculation(spec_type="draft-dflash", draft_model=str(head), draft_n_max=length)
        session = model.session(way if length else Speculation(spec_type="none"))
        flags = ["-md", head, "--spec-type", "draft-dflash", "--spec-draft-n-max", length]
        ours, theirs, own = [], [], []
        with running(
            peer, "-m", main, "-c", 512, "-np", 1, "-t", 2, *flags * bool(length)
        ) as server:
            for _ in range(ROUNDS + 1):
                steps = _our_steps(session, prompt, greedy)
                ours.append(statistics.median(seconds for seconds, _ in steps))
                own.append(statistics.median(around / seconds for seconds, around in steps))
                theirs.append(_their_step(server.http, body))
        step = statistics.median(ours[1:]), statistics.median(theirs[1:])
        plain = plain if length else step
        rows.append(
            [
                length,
                *(
                    f"{1e3 * side:.0f} ms, {side / one:.2f}"
                    for side, one in zip(step, plain, strict=True)
                ),
                spread([a / b for a, b in zip(ours[1:], theirs[1:], strict=True)]),
                f"{statistics.median(own[1:]):.1%}",
            ]
        )
    header = ["drafted", "a step of ours, and in plain steps", "llama-server's", "ours of its"]
    print_markdown([*header, "outside llama.cpp's passes"], rows)


def _our_steps(session: Any, prompt: list[int], sampling: Sampling) -> list[tuple[float, float]]:
    """Return each whole step's seconds, and those outside any pass. The first step is left out."""
    marks: list[tuple[float, float]] = []
    inside, decode, verify = [0.0], llama.llama_decode, loop.verify

    def timed_decode(*args: Any) -> Any:
        started, status = time.perf_counter(), decode(*args)
        inside[0] += time.perf_counter() - started
        return status

    def marking(*args: Any) -> Any:
        marks.append((time.perf_counter(), inside[0]))
        return verify(*args)

    with patch.object(llama, "llama_decode", timed_decode), patch.object(loop, "verify", marking):
        generation = session.generate(prompt, max_tokens=400, sampling=sampling)
        next(_ for _ in generation if len(marks) >= ANSWER)
        del generation  # Dropping it ends it.
    return [(b - a, b - a - (y - x)) for (a, x), (b, y) in itertools.pairwise(marks[:ANSWER])]


def _their_step(http: Any, body: dict[str, Any]) -> float:
    """Return the median time between the bursts of a stream, each of which is a step."""
    times: list[float] = []
    with http.stream(
        "POST", "/completion", json=body | {"stream": True, "n_predict": 400}
    ) as stream:
        for line in stream.iter_lines():
            if line and (not times or time.perf_counter() - times[-1] > 0.02):
                times.append(time.perf_counter())
            if len(times) > ANSWER:
                break
    time.sleep(1.5 * (step := float(np.median(np.diff(times[1:])))))  # Its last step goes on.
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama-server, from the pinned llama.cpp's source")
    parser.add_argument("--only", choices=["drafts", "time"])
    options = parser.parse_args()
    print_machine()
    if options.only != "time":
        same_drafts(options.peer)
    if options.only != "drafts":
        timings(options.peer)


if __name__ == "__main__":
    main()
