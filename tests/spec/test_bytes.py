"""Drafting through bytes: a draft model with another tokenizer, and copies across other splits."""

import contextlib
import functools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.base.drafts import ROOT, Draft, Limits, Source
from lookup_cli.constraints.structure import Grammar
from lookup_cli.engine.draft_loader import Translator, splitter_of
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.llama.spelling import no_spelling
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.models.splitter import Translation
from lookup_cli.spec.models.views import ByteView, ModelView
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from lookup_cli.spec.sources import DraftSources, make_drafter
from tests.rig.basics import steady, steady_model
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import Shape, write_model

PAIRS = [("llama-bpe", "smollm"), ("llama-spm", "qwen2"), ("qwen2", "llama-spm")]
WORDS = [
    "Oslo",
    " Tromsø",
    " naïve",
    " the",
    " unbelievably",
    "Москва",
    " 東京タワー",
    " مرحبا",
    "नमस्ते",
    " 한국어",
    "🦔",
    "👩\u200d🔬",
]
WORDS += [" 1234567", "48", ".", ",", "**", " ", "    ", "\t", "\n", "\n\n", "_id"]
WORDS += ["<|im_end|>", "</s>"]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=3, max_size=12).map("".join)
ROOM = Limits(200, 200, 64, linear_cost(0))


@pytest.fixture(scope="module")
def splitter(vocabulary_path):
    return functools.cache(lambda name: splitter_of(Tokenizer.open(vocabulary_path(name))))


class Knowing:
    """A draft model that knows the text, and splits it as its own tokenizer does."""

    tap, context_size, limits, seconds = None, 4096, ROOM, 0.0

    def __init__(self, own, text):
        self.own, self.vocabulary_size, self.truth = own, len(own.pieces), list(own.split(text))

    @contextlib.contextmanager
    def after(self, tokens, *_, **__):
        self.paths = {ROOT: tokens[1:].tolist()}
        yield self

    def evaluate(self, draft):
        rows = np.full((draft.size + 1, self.vocabulary_size), -30, np.float32)
        for node in range(ROOT, draft.size):
            if node != ROOT:
                self.paths[node] = [*self.paths[draft.parents[node]], int(draft.tokens[node])]
            path = self.paths[node]
            is_right = path == self.truth[: len(path)] and len(path) < len(self.truth)
            rows[node + 1, self.truth[len(path)] if is_right else self.own.ids[b"~"]] = 0
        return NodeLogits(rows, ROOT)


def first_guesses(main, own, text):
    """Yield each of the main model's tokens with the best guess at it, once that has been evaluated."""
    tokens, start = np.array(main.split(text), np.int32), np.array([min(own.special)], np.int32)
    view = ByteView(Knowing(own, text), Translation(main, own))
    view.sync(tokens[:0], start)
    for at in range(0, len(tokens) - 1, 2):
        draft = Draft(8)
        draft.add(tokens[at], ROOT, Source.DRAFT_MODEL)
        with view.explore(8, ROOM) as exploring:
            for node in (ROOT, 0):
                for _ in range(3):
                    guess = exploring.evaluate(draft).top([node], 1)[0][0, 0]
                    draft.add(guess, node, Source.DRAFT_MODEL)
                yield tokens[at + node + 1], guess
        view.extend(tokens[at : at + 2])


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_draft_model_that_knows_the_text_guesses_the_main_models_tokens(splitter, pair):
    main, own = map(splitter, pair)
    hits = []

    @settings(max_examples=25)
    @given(TEXTS)
    def guess(text):
        text = text.encode() + b" end"
        assert main.join(main.split(text)) == own.join(own.split(text)) == text
        hits.extend(truth == first for truth, first in first_guesses(main, own, text))

    guess()
    # The rest are long tokens for which the draft model would need more than a few passes.
    assert np.mean(hits) > 0.85


def test_digits_line_ends_and_words_are_joined_or_cut(splitter):
    for pair in (("llama-bpe", "smollm"), ("smollm", "llama-bpe")):
        text = b"It took 1234567 steps.\n\nThe ferry left Oslo at noon"
        pairs = list(first_guesses(*map(splitter, pair), text))
        assert [first for _, first in pairs] == [truth for truth, _ in pairs]


@given(st.binary(max_size=12))
def test_any_bytes_are_split_whole(splitter, text):
    for name in ("llama-bpe", "llama-spm"):
        assert splitter(name).join(splitter(name).split(text)) == text


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_the_tokens_are_plain_decodings(vocabulary_path, pair):
    main, own = (
        write_model(f"{n}.gguf", "llama", shape=Shape(32), vocabulary=vocabulary_path(n))
        for n in pair
    )
    model, helped = (
        steady_model(main, Engine(threads=1), modelled=steady(draft=(1e-5, 2e-5))),
        Speculation(draft_model=str(own)),
    )
    tree = replace(helped, spec_type="draft-model", draft_steps=2, draft_top_k=2)
    sessions = [Session(model, way, DraftFiles()) for way in (PLAIN, helped, tree)]

    @settings(max_examples=3)
    @given(TEXTS, st.integers(0, 99), st.booleans())
    def answer(text, seed, is_forced):
        forced = Grammar(f"root ::= {json.dumps(text, ensure_ascii=False)}", "grammar")
        request = Request(
            prompt=f"Say {text}".encode(),
            max_tokens=10,
            sampling=Sampling(seed=seed),
            structure=forced if is_forced else None,
        )
        plain, *others = (session.generate(request).finish() for session in sessions)
        assert [other.tokens for other in others] == [plain.tokens] * 2
        assert is_forced or others[1].figures.drafted_by_source[Source.DRAFT_MODEL]

    answer()


def test_it_reads_a_chat_through_its_own_template(tokenizer):
    main = Tokenizer.open(write_model("a.gguf", "llama"))
    translator, prompt = Translator(main, tokenizer), main.encode_whole(b"user:Hi")
    chat = translator.prompt_for(Request(prompt=prompt, messages=user("Hi")))
    assert tokenizer.decode(chat).endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert tokenizer.decode(translator.prompt_for(Request(prompt=prompt))) == "user:Hi"


def test_a_batch_a_chat_and_a_server(lookup, piped, model_path):
    own = write_model("own.gguf", "llama")
    flags = ("-md", own, "--spec-type", "draft-model", "--spec-draft-p-min", 0, "--draft", 2)
    flags += ("--temp", 0, "-n", 12)
    Path("batch.txt").write_text("Hi.\nCount to ten.\n")
    lines = lookup("-m", model_path, *flags, "--chat", "--batch", "batch.txt", "--check").out
    results = [*map(json.loads, lines.splitlines())]
    results += piped(["Hi.", "Again."], *flags, "--check", "--json").json["turns"]
    assert [r["check"]["identical"] and r["n_drafted"] > 0 for r in results] == [True] * 4
    with Server(model_path, *flags) as server:
        answer = server.http.post(CHAT, json={"messages": user("Hi.")}).json()
    assert answer["choices"][0]["message"]["content"] == results[0]["text"]
    assert answer["timings"]["draft_n"] > 0


def test_of_a_long_prompt_only_the_opening_and_the_end_are_read():
    seen = []
    model = SimpleNamespace(tap=None, context_size=8192, vocabulary_size=9000)
    model.after = lambda tokens, *_, **__: seen.append(tokens.tolist())
    view = ModelView(model, reads_all=False)
    view.sync(np.arange(5000, dtype=np.int32), None)
    view.explore(8, ROOM)
    view.extend(np.array([7, 8], np.int32))
    view.explore(8, ROOM)
    assert len(seen[0]) < 600 and (seen[0][0], seen[0][-1]) == (0, 4999)
    assert seen[1] == [*seen[0], 7, 8]


def test_a_copy_survives_another_split(tokenizer):
    names = ["Lindqvist", "Ouagadougou", "Kaczmarek", "Thessaloniki", "Oyelaran", "Vladivostok"]
    prompt, answer = f"We met {' and '.join(names)}.\n", "".join(f'"{n}"\n' for n in names)
    recording = Recording(*(tokenizer.encode(text.encode()) for text in (prompt, answer)))
    knowledge = open_sources(DraftFiles(), tokenizer)

    def num_steps(known: DraftSources):
        drafter = make_drafter(Speculation(), known)
        return replay(drafter, [recording], replay_limits(linear_cost(0.05))).num_steps

    assert num_steps(knowledge) < 0.7 * num_steps(replace(knowledge, spelling=no_spelling))
