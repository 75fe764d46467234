"""Chat commands that follow another one."""

import json
from pathlib import Path

import pytest

from cache_formats.support.errors import UsageError
from lookup_cli.cli.chat.code_blocks import write_code
from tests.rig.tiny_models import write_model


def test_help_undo_and_load(piped):
    Path("notes.txt").write_text("abc")
    lines = [
        "/?",
        "/file notes.txt",
        "first",
        "/undo",
        "second",
        "/save chat.json",
        "/load chat.json",
    ]
    outcome = piped(lines, "--json", "--spec-type", "none", model=write_model("a.gguf", "llama"))
    question, _ = json.loads(Path("chat.json").read_text())["messages"]
    assert question["content"] == "notes.txt:\nabc\n\nsecond" and len(outcome.json["turns"]) == 2
    for words in "list these commands", "Took back: first\n", "holds no settings":
        assert words in outcome.err


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("interrupted", "Ctrl-C"), ("length", "/set n"), ("context", "-c"), (None, "no closing")],
)
def test_write_names_what_cut_the_code_short(reason, cause):
    with pytest.raises(UsageError, match=cause):
        write_code(Path("a.py"), [{"role": "assistant", "content": "```\na"}], reason, None, str)
