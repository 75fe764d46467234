"""Each kind of head, with random weights, on tiny models."""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from lookup_cli.base.drafts import ROOT, Draft, HeadInputs, Source
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.auto.with_model import AutoWithModel
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady, steady_model
from tests.rig.scripts import PROMPT, Scripted
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_heads import PAIRS, write_assistant, write_block, write_eagle3
from tests.rig.tiny_models import Shape, write_model

GREEDY = Request(max_tokens=60, sampling=Sampling(temperature=0, ignore_eos=True))
SEEDED = Request(max_tokens=60, sampling=Sampling(seed=1, ignore_eos=True))
LINE = ("-p", "abcabc" * 3, "-n", 30, "--temp", 0, "-t", 1, "--check", "--json")


FREE = 1e-6, 1e-6


def loaded(name, modelled=None, **engine):
    main, head = PAIRS[name]()
    speculation = Speculation(spec_type=f"draft-{name.split()[0]}", draft_model=head and str(head))
    return steady_model(main, Engine(threads=1, **engine), modelled=modelled), speculation


def generate(model, speculation, request=GREEDY, prompt=PROMPT):
    return (
        Session(model, speculation, DraftFiles()).generate(replace(request, prompt=prompt)).finish()
    )


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("request_", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_chains_trees_and_auto_equal_plain(name, request_):
    model, chain = loaded(name, steady((0.01, 0.012), FREE))  # So that auto asks it.
    tree = replace(chain, draft_top_k=3, draft_steps=3, draft_verify_size=10)
    plain = generate(model, PLAIN, request_).tokens
    answers = [
        generate(model, way, request_) for way in (chain, tree, replace(chain, spec_type="auto"))
    ]
    assert [answer.tokens for answer in answers] == [plain] * 3
    assert 0 < answers[1].figures.num_accepted < answers[1].figures.num_drafted
    if request_ is SEEDED:  # A greedy answer may be a loop, which n-grams know.
        assert answers[2].figures.drafted_by_source[Source.DRAFT_MODEL] > 0
    # A prefix is reused with its states.
    assert answers[1].n_evaluated < 20 < answers[0].n_evaluated


def test_a_head_that_is_not_asked_does_not_run_in_steps(monkeypatch):
    model, chain = loaded("eagle3", steady(draft=(1e3, 2e3)))
    head, prompt = model.draft_model(chain)[0].context, PROMPT[:10]
    model.draft_model(replace(chain, spec_type="auto"))  # It is timed once.
    monkeypatch.setattr(head, "decode", None)
    monkeypatch.setattr(head, "_encoded", None)
    answer = generate(model, replace(chain, spec_type="auto"), prompt=prompt)
    assert answer.tokens == generate(model, PLAIN, prompt=prompt).tokens


class Watching(Scripted):
    """Before each scripted draft, it notes the head's logits after the root and after a guess."""

    def __init__(self, head, prompt, truth, script):
        super().__init__(truth, script)
        self.head, self.prompt, self.seen = head, list(prompt), {}

    def propose(self, limits):
        tokens, draft = np.array(self.prompt + self.truth[: self.done], np.int32), Draft(1)
        with self.head.after(
            tokens, HeadInputs(limits.states, limits.sequence, depth=3)
        ) as exploring:
            if exploring is None:
                return super().propose(limits)
            first = exploring.evaluate(draft).logits(ROOT).copy()
            draft.add(100, ROOT, Source.DRAFT_MODEL)
            self.seen[len(tokens)] = np.array([first, exploring.evaluate(draft).logits(0)])
        return super().propose(limits)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    ("kernels", "restores"), [("auto", False), ("auto", True), ("llama", False)]
)
def test_after_accepted_and_rejected_drafts_a_head_is_as_if_fresh(name, kernels, restores):
    model, speculation = loaded(name, kernels=kernels, prompt_cache="cache" if restores else None)
    head, plain = model.draft_model(speculation)[0], generate(model, PLAIN).tokens

    def watched(prompt, request, truth):
        watching = Watching(head, prompt, truth, [(2, 1), (0, 2), (5, 0), (1, 20), (0, 0)])
        session, drafters = (
            Session(model, speculation, DraftFiles()),
            DrafterPool(lambda: watching),
        )
        answer = session.generate(replace(request, prompt=prompt), drafters=drafters).finish()
        return watching.seen, answer

    if restores:  # The first run stores the prompt with this head's states.
        watched(PROMPT, replace(GREEDY, max_tokens=1), [])
        model.disk.flush()
        model.kv.clear()
        head.forget()
    seen, answer = watched(PROMPT, GREEDY, plain)
    assert answer.tokens == plain and len(seen) > 10
    assert answer.n_evaluated < 20 or not restores
    assert 10 < answer.figures.num_accepted < answer.figures.num_drafted
    for length, logits in list(seen.items())[::3]:
        head.forget()
        model.kv.clear()
        prompt = np.array([*PROMPT, *plain][:length], np.int32)
        fresh = watched(prompt, replace(GREEDY, max_tokens=1, cache_prompt=False), [])[0][length]
        np.testing.assert_allclose(logits, fresh, atol=0.05 if kernels == "llama" else 1e-3)


@pytest.mark.parametrize("name", ["eagle3", "dspark", "mtp assistant"])
def test_a_batch_a_chat_and_a_server(lookup, piped, name):
    main, head = PAIRS[name]()
    prompts = ["abc" * n + "de" for n in range(3, 9)]
    Path("batch.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in prompts))
    flags = ("-md", head, "--spec-type", f"draft-{name.split()[0]}", "-t", 1, "--temp", 0, "-n", 20)
    lines = lookup(
        "-m", main, *flags, "--batch", "batch.jsonl", "-np", 4, "--check"
    ).out.splitlines()
    results = map(json.loads, lines)
    assert [r["check"]["identical"] and r["n_drafted"] > 0 for r in results] == [True] * 6
    turns, plain = (
        piped(prompts[:2], *way, "--json", model=main).json["turns"]
        for way in (flags, ("--spec-type", "none", "-n", 20))
    )
    assert [turn["tokens"] for turn in turns] == [turn["tokens"] for turn in plain]
    assert turns[1]["n_prompt_evaluated"] <= turns[1]["n_prompt"] - turns[0]["n_prompt"]
    with Server(main, *flags) as server:
        answer = server.http.post(CHAT, json={"messages": user(prompts[0])}).json()
    assert answer["choices"][0]["message"]["content"] == turns[0]["text"]
    assert answer["timings"]["draft_n"] == turns[0]["n_drafted"]


def test_settings_and_md_auto(lookup):
    main, head = PAIRS["eagle3"]()
    vllm = json.dumps({"method": "eagle3", "model": str(head), "num_speculative_tokens": 2})
    edge = json.dumps({"draftingTopK": 2, "draftingStep": 2, "verifySize": 4})
    own = write_model("own.gguf", "qwen35", mtp="inside")
    for config, flags, expected in (
        (vllm, ("-m", main), ["draft-eagle3", "eagle3", 192, 32]),
        (edge, ("-m", main, "-md", head), ["draft-eagle3", "eagle3", 192, 32]),
        ('{"method": "qwen3_next_mtp"}', ("-m", own), ["draft-mtp", "mtp", 64, 64]),
    ):
        facts = lookup("config", config, *flags, "--json").json
        keys = ("method", "mode", "base_output_hidden_dim", "draft_hidden_size")
        assert ([facts[key] for key in keys], facts["warnings"]) == (expected, [])
        result = lookup(*flags, *LINE, "--speculative-config", config).json
        assert result["check"]["identical"] and result["sources"]["draft_model"]["n_drafted"]
    assert "drafting with h.gguf" in lookup("-m", main, *LINE, "-md", "auto").err
    assert "own MTP layers" in lookup("-m", own, *LINE, "-md", "auto").err


def test_a_head_that_does_not_fit_is_refused(lookup, model_path):
    def refused(model, head, kind, *words):
        flags = ("-md", head) if head else ()
        outcome = lookup("-m", model, *flags, "--spec-type", kind, "-p", "a")
        outcome.assert_refused(model, head or "", *words)

    main, alone = write_model("a.gguf", "llama"), write_model("m.gguf", "qwen35", mtp="alone")
    refused(main, write_eagle3("wide.gguf", main_width=128), "auto", "384", "192")
    refused(main, write_eagle3("deep.gguf", layers=(0, 1, 9)), "draft-eagle3", "layers")
    refused(main, write_eagle3("thin.gguf", shape=Shape(width=32), borrows=True), "auto", "borrow")
    refused(main, write_eagle3("words.gguf", vocabulary=model_path), "auto", "tokenizer")
    refused(write_model("g.gguf", "gemma3"), write_eagle3("h.gguf"), "auto", "gemma3")
    refused(main, alone, "draft-mtp", "qwen35")
    refused(main, "h.gguf", "draft-mtp", "is no MTP head")
    refused(main, main, "draft-eagle3", "is no EAGLE-3 head")
    refused(main, None, "draft-mtp", "no MTP head")
    refused(main, write_block("b.gguf", "dflash", shape=Shape(width=32)), "auto", "64", "128")
    refused(main, write_block("b.gguf", "dflash"), "draft-dspark", "is no DSpark head")
    refused(main, write_block("b.gguf", "dspark", layers=(0, 7)), "draft-dflash", "layers")
    refused(main, write_assistant("s.gguf"), "draft-mtp", "gemma4")
    other = write_assistant("s.gguf", shape=Shape(width=32, head_size=64))
    refused(write_model("g.gguf", "gemma4"), other, "auto", "KV cache")
    for head in (alone, "h.gguf", "b.gguf", other):
        refused(head, None, "none", "-md")


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark", "mtp assistant"])
def test_the_kind_is_read_from_the_file(lookup, name):
    (main, head), kind = PAIRS[name](), name.split()[0]
    vllm = json.dumps({"method": kind, "model": str(head), "num_speculative_tokens": 2})
    assert lookup("config", vllm, "-m", main, "--json").json["mode"] == kind
    family = "draft-mtp" if kind == "mtp" else "draft-dflash"
    for flags in (("--speculative-config", vllm), ("-md", "auto", "--spec-type", family)):
        result = lookup("-m", main, *LINE, *flags).json
        assert result["check"]["identical"] and result["sources"]["draft_model"]["n_drafted"]


def test_a_chain_ends_with_the_block(lookup):
    main, head = PAIRS["dflash"]()
    outcome = lookup("-m", main, "-md", head, *LINE, "--spec-type", "draft-dflash", "--draft", 9)
    assert "5 tokens at most" in outcome.err
    assert 4 < outcome.json["n_drafted"] / outcome.json["n_steps"] <= 5


def test_auto_builds_a_tree_from_one_pass_of_a_block(monkeypatch):
    model, chain = loaded("dflash", steady((0.01, 0.0102), FREE))
    auto, blocks, trees = replace(chain, spec_type="auto"), [], []
    context, propose = model.draft_model(auto)[0].context, AutoWithModel.propose
    decode = context.decode
    monkeypatch.setattr(context, "decode", lambda *a: blocks.append(any(a[2])) or decode(*a))

    def noting(self, limits):
        draft = propose(self, limits)
        trees.append(draft.parents[: draft.size][draft.source[: draft.size] == Source.DRAFT_MODEL])
        return draft

    monkeypatch.setattr(AutoWithModel, "propose", noting)
    assert 0 < generate(model, auto, SEEDED).figures.num_steps >= sum(blocks) > 0
    assert any(len(parents) > len(set(parents.tolist())) > 2 for parents in trees)


def test_an_assistant_reads_our_cache_as_llama_cpps():
    """Our kernels store the main model's KV cache in a form of their own."""
    seen = []
    for kernels in ("auto", "llama"):
        model, speculation = loaded("mtp assistant", kernels=kernels)
        head = model.draft_model(speculation)[0]
        watching, session = (
            Watching(head, PROMPT, [], [(0, 0)]),
            Session(model, speculation, DraftFiles()),
        )
        request = replace(GREEDY, prompt=PROMPT, max_tokens=1)
        session.generate(request, drafters=DrafterPool(partial(copy.copy, watching))).finish()
        seen.append(watching.seen[len(PROMPT)])
    np.testing.assert_allclose(*seen, atol=0.1)
    assert seen[0].std() > 0.1


def test_an_assistant_follows_a_kv_cache_that_grows():
    model, chain = loaded("mtp assistant")
    before, plain = generate(model, chain), generate(model, PLAIN).tokens
    model.reserve(1, 1, 64)
    after = generate(model, chain)
    assert before.tokens == after.tokens == plain
    assert 0 < after.figures.num_drafted == before.figures.num_drafted
