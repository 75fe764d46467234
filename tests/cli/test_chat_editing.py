"""A chat to edit with: its commands, and how its answers are laid out."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup_cli.cli.chat.code_blocks import last_code_block
from lookup_cli.cli.chat.typesetting import Typesetter

CODE = "def f():\n    return 'é'\n"
ANSWER = f"First:\n```\nx\n```\nThen:\n```python\n{CODE}```\nDone."


def saved(name, answer=ANSWER):
    turn = [{"role": "user", "content": "Write f."}, {"role": "assistant", "content": answer}]
    Path(name).write_text(json.dumps({"messages": turn}))
    return f"/load {name}"


def messages(name):
    return [(m["role"], m["content"]) for m in json.loads(Path(name).read_text())["messages"]]


def test_write_makes_a_file_and_asks_before_replacing_one(piped):
    old = "\ufeffdef f():\r\n    pass\r\n".encode()
    for name in ("kept.py", "replaced.py"):
        Path(name).write_bytes(old)
    lines = [saved("a.json"), "/write new.py", "/write kept.py", "n", "/write replaced.py", "y"]
    outcome = piped([*lines, "/write new.py", "/write kept.py"])
    assert outcome.status == 0
    assert "assistant: First:" in outcome.err
    assert "-    pass\n+    return 'é'" in outcome.err
    assert "new.py has that code already" in outcome.err
    assert Path("new.py").read_text() == CODE
    assert Path("kept.py").read_bytes() == old
    assert Path("replaced.py").read_bytes() == ("\ufeff" + CODE.replace("\n", "\r\n")).encode()


@pytest.mark.parametrize(
    ("mark", "encoding"), [("\ufeff", "utf-16-le"), ("\ufeff", "utf-32-be"), ("", "utf-16-be")]
)
def test_write_keeps_a_files_encoding(piped, mark, encoding):
    Path("a.py").write_bytes(f"{mark}x = 1\r\n".encode(encoding))
    flags = () if mark else ("--encoding", encoding)
    assert piped(["\ufeff" + saved("a.json"), "/write a.py", "y"], *flags).status == 0
    assert Path("a.py").read_bytes() == (mark + CODE.replace("\n", "\r\n")).encode(encoding)


def test_save_asks_before_replacing_another_chat(piped):
    saved("b.json", "Another.")
    own = piped([saved("a.json"), "/undo", "/save a.json", "/system Be brief.", "/save a.json"])
    assert ("Replace" in own.err, messages("a.json")) == (False, [("system", "Be brief.")])
    assert "another chat" in piped(["/load a.json", "/save b.json", "n"]).err
    assert "another chat" in piped(["/load b.json", "/reset", "/save b.json"]).err
    assert messages("b.json")[-1] == ("assistant", "Another.")
    piped(["/load a.json", "/save b.json", "y"])
    assert messages("b.json") == messages("a.json")


def test_write_needs_a_whole_block(piped):
    piped([saved("a.json", "No code."), "/write a.py"]).assert_refused("no answer has", status=2)
    piped([saved("a.json", "```\nx = ["), "/write a.py"]).assert_refused("cut short", status=2)
    piped([saved("a.json"), "/write gone/a.py"]).assert_refused("gone")
    assert not Path("a.py").exists()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("````md\n```\ninner\n```\n````", "```\ninner\n```\n"),
        ("1. Run:\n   ~~~sh\n   ls\n     -l\n   ~~~\n", "ls\n  -l\n"),
        ("```\r\na\r\n```\r\n```inline``` text", "a\n"),
    ],
)
def test_code_blocks(text, code):
    assert last_code_block(text) == (code, True)


def test_undo_system_set_and_exit(piped):
    lines = [
        "One",
        "/set n 3",
        "Two",
        "/undo",
        "/system Be brief.",
        "/set temp=0.5",
        "/save a.json",
    ]
    outcome = piped([*lines, "/system -", "/save b.json", "/exit", "Never"], "--json")
    first, second = outcome.json["turns"]
    turn = [("user", "One"), ("assistant", first["content"])]
    assert (messages("a.json"), messages("b.json")) == ([("system", "Be brief."), *turn], turn)
    assert second["n_predict"] == 3
    assert "temp=0.5" in outcome.err
    for line, word in (("/undo", "no message"), ("/set top-p 2", "top-p"), ("/set n x", "number")):
        piped([line]).assert_refused(word, status=2)


def typeset(parts, width, highlights=False):
    runs = []
    typesetter = Typesetter(lambda *run: runs.append(run), lambda: width, highlights=highlights)
    for part in parts:
        typesetter.write(part, None)
    typesetter.flush()
    return "".join(text for text, _ in runs), runs


def test_prose_wraps_between_words_and_code_stays_whole():
    code = "```python\ndef a_long_name(first, second):  # and a comment\n```"
    text, runs = typeset(f"- one two three four\n{code}\nfive six seven", 12, highlights=True)
    assert text == f"- one two\n  three four\n{code}\nfive six\nseven"
    assert {"def", "# and a comment"} <= {text for text, style in runs if style}


@given(st.lists(st.sampled_from(["word", "a", " ", "  ", "\n", "```", "字"])), st.integers(5, 30))
def test_typesetting_keeps_the_text_however_it_is_cut(words, width):
    text = "".join(words)
    shown = typeset(words, width)[0]
    assert shown == typeset(text, width)[0]
    assert "".join(shown.split()) == "".join(text.split())
