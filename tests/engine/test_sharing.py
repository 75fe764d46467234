"""What requests share: prefixes and history, unless a salt keeps them apart."""

from pathlib import Path

import numpy as np
import pytest

from cache_formats.cache import Cache
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.servers import CHAT, Server, user
from tests.rig.stepping import greedy, letters
from tests.rig.tiny_models import write_model


@pytest.fixture(scope="module")
def server(model_path):
    with Server("-m", model_path, "-c", 2048, "--temp", 0, "-n", 24) as up:
        yield up


def test_chats_in_alternation_leave_the_history_of_chats_in_a_row():
    model = steady_model(write_model("a.gguf", "llama"), Engine(ctx_size=2048, threads=1))

    def history_sizes(name, order):
        session = Session(model, Speculation(), DraftFiles(dynamic=Path(name)))
        texts = [letters(40, 0)] * 2
        for number, chat in enumerate(order):
            question = np.append(10 + chat, letters(29, len(texts[chat]))).astype(np.int32)
            prompt = np.append(texts[chat], question)
            answer = session.generate(greedy(prompt, 10)).finish()
            texts[chat] = np.append(prompt, answer.tokens).astype(np.int32)
            if number % 7 == 0:
                session.save()
        session.save()
        in_memory = sum(int(log.size[0]) for log in session._drafters._first._experience.logs)
        return len(Cache(Path(name)).learned.history), in_memory

    in_a_row = history_sizes("row.lkc", [0] * 20 + [1] * 20)
    assert history_sizes("turns.lkc", [0, 1] * 20) == in_a_row
    assert in_a_row[0] == 40 + 40 * 40


def test_a_salt_shares_no_prefix_and_no_history(server):
    def ask(**fields):
        body = {"messages": user("Invent a tale of a quokka in Zanzibar."), **fields}
        answer = server.http.post(CHAT, json=body).json()
        assert "ignored_fields" not in answer
        timings = answer["timings"]
        return timings["cache_n"] > 0, timings["draft_n_accepted"] > 16

    salts = [None, None, "a", "a", "b", "a", "b"]
    seen = [salt in salts[:number] for number, salt in enumerate(salts)]
    assert [ask(cache_salt=salt)[0] for salt in salts] == seen
    assert ask(cache_prompt=False, priority=3)[0] is False


def test_a_salt_drafts_only_from_its_own_history_and_saves_none(model):
    def sources(session, salt):
        answer = session.generate(greedy(b"A quokka in Zanzibar", 24, cache_salt=salt)).finish()
        return answer.figures.by_source("").get("history", {}).get("n_accept", 0) > 10

    session = Session(model, Speculation(), files := DraftFiles(dynamic=Path("d.lkc")))
    assert [sources(session, salt) for salt in ("a", None, "b", "a", None)] == [0, 0, 0, 1, 1]
    session.save()
    assert Cache(files.dynamic).learned.history.lengths[:, 1].tolist() == [24, 24]
    session = Session(model, Speculation(), files)
    assert [sources(session, salt) for salt in ("a", None)] == [False, True]


def test_fields_that_have_no_effect_are_listed(server):
    body = {"messages": user("Hi"), "max_tokens": 1, "id_slot": 2, "user": "Ada", "store": False}
    assert server.http.post(CHAT, json=body).json()["ignored_fields"] == ["id_slot", "user"]


def test_a_prompts_progress_is_sent_on_request(server):
    asked = {"model": "any", "messages": user("one more " * 300), "max_tokens": 1, "stream": True}
    chunks = server.client.chat.completions.create(**asked, extra_body={"return_progress": True})
    reports = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    assert reports[0]["processed"] < reports[-1]["processed"] == reports[-1]["total"] > 600
