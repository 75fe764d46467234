"""Agents' transcripts and chat services' exports."""

import contextlib
import html
import json
import os
import random
from pathlib import Path

import pytest

from cache_formats.support.errors import InputError
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.recordings import Chunking, Recordings
from lookup_cli.jobs.settings import SILENT
from tests.rig.bodies import with_odd_value

ASK, WHY, OUTPUT = "When does the shop open?", "I should read the file.", "The shop opens at nine."
ANSWER, AGAIN, LAST = "The shop opens at nine.", "And on Sundays?", "The shop opens at ten then."
ARGUMENTS = {"path": "hours.txt"}
TURNS = [("user", ASK), ("assistant", ANSWER), ("user", AGAIN), ("assistant", LAST)]
USE = {"type": "tool_use", "id": "c", "name": "read", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": OUTPUT}]}
THOUGHT = {"type": "thinking", "thinking": WHY}


def text(it, kind="text"):
    return [{"type": kind, "text": it}]


def tree(make):
    """The turns as nodes, between an answer that was written anew and one that was not chosen."""
    nodes = [("old", "0", "assistant", "Never.")]
    nodes += [(str(n), str(n - 1) if n else None, *turn) for n, turn in enumerate(TURNS)]
    return {
        key: make(key, *rest) for key, *rest in [*nodes, ("other", "2", "assistant", "Closed.")]
    }


def chatgpt(key, parent, role, said):
    content = {"content_type": "text", "parts": [said]}
    return {"id": key, "parent": parent, "message": {"author": {"role": role}, "content": content}}


def claude(key, parent, role, said):
    sender = "human" if role == "user" else role
    return {"uuid": key, "parent_message_uuid": parent, "sender": sender, "content": text(said)}


def webui(key, parent, role, said):
    return {"id": key, "parentId": parent, "role": role, "content": said, "timestamp": 1}


CHATS = {
    "chatgpt.json": [{"title": "a", "mapping": tree(chatgpt), "current_node": "3"}],
    "claude.json": [{"chat_messages": [*tree(claude).values()], "current_leaf_message_uuid": "3"}],
    "webui.json": [{"chat": {"history": {"messages": tree(webui), "currentId": "3"}}}],
    "flat.json": [{"chat": {"messages": [{"role": role, "content": it} for role, it in TURNS]}}],
    "messages.jsonl": [{"role": role, "content": it} for role, it in TURNS],
}
ITEMS = [
    {"type": "message", "role": "user", "content": text(ASK, "input_text")},
    {"type": "reasoning", "summary": text(WHY, "summary_text"), "encrypted_content": "x"},
    {"type": "function_call", "name": "read", "call_id": "c", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c", "output": OUTPUT},
    {"type": "reasoning", "summary": [], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": text(ANSWER, "output_text")},
]
WRAPPED = [
    {"type": role, "uuid": str(n), "message": {"id": key, "role": role, "content": content}}
    for n, (role, key, content) in enumerate(
        [
            ("user", None, ASK),
            ("assistant", "a", [THOUGHT]),
            ("assistant", "a", [USE]),
            ("user", None, [RESULT]),
            ("assistant", "b", text(ANSWER)),
        ]
    )
]
GEMINI_CALL = {"id": "c", "name": "read", "args": ARGUMENTS}
GEMINI_CALL["result"] = [{"functionResponse": {"response": {"output": OUTPUT}}}]
GEMINI = [
    {"id": "1", "type": "user", "content": ASK},
    {
        "id": "2",
        "type": "gemini",
        "content": "",
        "thoughts": [{"description": WHY}],
        "toolCalls": [GEMINI_CALL],
    },
    {"id": "3", "type": "gemini", "content": ANSWER},
]
OPENCODE_CALL = {
    "type": "tool",
    "tool": "read",
    "callID": "c",
    "state": {"input": ARGUMENTS, "output": OUTPUT},
}
COPILOT_CALL = {"toolCallId": "c", "name": "read", "arguments": ARGUMENTS}
FOLDED = f"""<details type="reasoning" done="true" duration="2">
<summary>Thought for 2 seconds</summary>
> {WHY}
</details>
<details type="tool_calls" done="true" id="c" name="read" arguments="{html.escape(json.dumps(json.dumps(ARGUMENTS)))}" result="{html.escape(json.dumps(OUTPUT))}">
<summary>Tool Executed</summary>
</details>
{ANSWER}"""
WITH_TOOLS = {
    "codex.jsonl": [
        {"type": "session_meta", "payload": {"id": "a", "instructions": None}},
        *({"type": "response_item", "payload": it} for it in ITEMS),
        {"type": "event_msg", "payload": {"type": "agent_message", "message": ANSWER}},
    ],
    "items.jsonl": [{"id": "a", "instructions": None}, {"record_type": "state"}, *ITEMS],
    "wrapped.jsonl": [{"type": "summary", "summary": "a"}, *WRAPPED, WRAPPED[2]],
    "pi.jsonl": [
        {"type": "session", "id": "a"},
        *(
            {"type": "message", "message": it}
            for it in (
                {"role": "user", "content": text(ASK)},
                {"role": "assistant", "content": [THOUGHT, USE | {"type": "toolCall"}]},
                {"role": "toolResult", "toolCallId": "c", "content": text(OUTPUT)},
                {"role": "assistant", "content": text(ANSWER)},
            )
        ),
    ],
    "gemini.json": {"sessionId": "a", "messages": GEMINI},
    "gemini.jsonl": [
        {"sessionId": "a"},
        {"$set": {"a": 1}},
        {"$set": {"messages": GEMINI[:1]}},
        GEMINI[1] | {"toolCalls": []},
        GEMINI[1] | {"content": [{"text": WHY, "thought": True}, {"functionCall": GEMINI_CALL}]},
        {"id": "again", "type": "user", "content": GEMINI_CALL["result"]},
        GEMINI[2],
    ],
    "copilot.jsonl": [
        {"type": kind, "data": data}
        for kind, data in (
            ("session.start", {}),
            ("user.message", {"content": ASK}),
            ("assistant.message", {"reasoningText": WHY, "toolRequests": [COPILOT_CALL]}),
            ("tool.execution_complete", {"toolCallId": "c", "result": {"content": OUTPUT}}),
            ("assistant.message", {"content": ANSWER}),
        )
    ],
    **{
        name: [{"chat": {"messages": [ITEMS[0], {"role": "assistant", **answer}]}}]
        for name, answer in {
            "webui.json": {"content": ANSWER, "output": ITEMS[1:]},
            "folded.json": {"content": FOLDED},
        }.items()
    },
    "claude.json": [
        {
            "chat_messages": [
                {"sender": "human", "text": ASK},
                {"sender": "assistant", "content": [THOUGHT, USE, RESULT, *text(ANSWER)]},
            ]
        }
    ],
    "opencode.json": {
        "messages": [
            {"info": {"role": "user"}, "parts": text(ASK)},
            {
                "info": {"role": "assistant"},
                "parts": [{"type": "step-start"}, *text(WHY, "reasoning"), OPENCODE_CALL],
            },
            {"info": {"role": "assistant"}, "parts": text(ANSWER)},
        ]
    },
}


def write(name, content):
    lines = content if str(name).endswith("l") else [content]
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


@pytest.fixture
def replayed(tokenizer):
    def read(name):
        corpus = Corpus([Input(Path(name))], Reading(), expects_logs=True)
        found = Recordings(corpus, tokenizer, Chunking()).read(SILENT)
        return [(tokenizer.decode(it.prompt), tokenizer.decode(it.completion)) for it in found]

    return read


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_replays_as_the_log_of_its_requests(lookup, model_path, replayed, name):
    messages = CHATS["messages.jsonl"]
    write("log.jsonl", [{"messages": messages[:2]}, {"messages": messages}])
    assert replayed(write(name, CHATS[name])) == replayed("log.jsonl")
    write("whole.jsonl", [{"messages": messages}])
    for source, cache in (name, "a.bin"), ("whole.jsonl", "b.bin"):
        assert lookup("create", "-m", model_path, "-f", source, "-lcs", cache).status == 0
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_an_agents_turns_are_the_same_in_every_form(replayed, name):
    (first, call), (second, answer) = found = replayed(write(name, WITH_TOOLS[name]))
    assert (call, answer) == (
        f"{WHY}\n{json.dumps({'name': 'read', 'arguments': ARGUMENTS})}",
        ANSWER,
    )
    assert ASK in first and OUTPUT not in first and OUTPUT in second.removeprefix(first + call)
    assert found == replayed(write("codex.jsonl", WITH_TOOLS["codex.jsonl"]))


def test_open_webuis_folded_reasoning_is_unquoted(replayed):
    folded = f'<details type="reasoning" done="true">\n<summary>2 s</summary>\n&gt; a\n> b &amp; c\n</details>\n{LAST}'
    chat = {
        "messages": [
            {"role": "user", "content": ASK},
            {"role": "assistant", "content": folded.replace("&gt;", ">")},
        ]
    }
    assert replayed(write("a.json", [{"chat": chat}]))[0][1] == f"a\nb & c\n{LAST}"


def test_a_sub_agent_and_a_summary_begin_anew_and_a_broken_line_is_counted(
    replayed, lookup, model_path
):
    def line(role, said, **more):
        return {"type": role, "message": {"role": role, "content": said}, **more}

    side = {"isSidechain": True, "agentId": "s"}
    lines = [line("user", "A"), line("user", "B", **side), line("assistant", "b", **side)]
    lines += [
        line("assistant", "a"),
        line("user", "C", isCompactSummary=True),
        line("assistant", "c"),
    ]
    with open(
        write("a.jsonl", [*lines, line("assistant", "x", isApiErrorMessage=True)]), "a"
    ) as file:
        file.write('{"type": "assi')
    found = {
        answer: [it for it in "ABC" if f"\n{it}<" in prompt]
        for prompt, answer in replayed("a.jsonl")
    }
    assert found == {"a": ["A"], "b": ["B"], "c": ["C"]}
    assert (
        "line 8: is not valid JSON"
        in lookup("stats", "-m", model_path, "-f", "a.jsonl", "--json").err
    )


def test_a_folder_of_them_and_a_batch(replayed, lookup, model_path):
    os.makedirs("all/export")
    write("all/export/conversations.json", CHATS["chatgpt.json"])
    write("all/export/user.json", {"email": "me@example.com"})
    Path("all/export/chat.html").write_text(ANSWER)
    write("all/codex.jsonl", WITH_TOOLS["codex.jsonl"])
    assert [answer for _, answer in replayed("all")][1:] == [ANSWER, ANSWER, LAST]
    flags = "--batch", "all/export/conversations.json", "-n", 1, "--spec-type", "none"
    first, second = map(json.loads, lookup("generate", "-m", model_path, *flags).out.splitlines())
    assert first["n_prompt"] < second["n_prompt"]


UUID = "01234567-89ab-cdef-0123-456789abcdef"


@pytest.mark.parametrize(
    ("transcript", "others"),
    [
        (f"{UUID}/events.jsonl", [f"{UUID}/workspace.yaml", f"{UUID}/checkpoints/index.md"]),
        ("a/chats/session.jsonl", ["a/.project_root", "a/logs.json"]),
        (f"a/{UUID}.jsonl", [f"a/{UUID}/tool-results/1.txt", "a/memory/MEMORY.md"]),
    ],
)
def test_an_agents_bookkeeping_is_no_answer(replayed, caplog, transcript, others):
    for name in (transcript, *others):
        Path("all", name).parent.mkdir(parents=True, exist_ok=True)
        Path("all", name).write_text("Some words of the agent's own.")
    write(f"all/{transcript}", WITH_TOOLS["codex.jsonl"])
    assert replayed("all") == replayed(f"all/{transcript}") and "plain text" not in caplog.text
    Path("all/notes.txt").write_text(LAST)
    assert len(replayed("all")) == 3 and "all/notes.txt are read as plain text" in caplog.text


def test_each_message_is_tokenized_once_and_prompts_share_their_memory(tokenizer):
    write("long.jsonl", CHATS["messages.jsonl"] * 300)
    corpus = Corpus([Input(Path("long.jsonl"))], Reading())
    found = list(Recordings(corpus, tokenizer, Chunking()).read(SILENT))
    buffers = {id(it.prompt.base): len(it.prompt.base) for it in found}
    assert len(found) == 600 and sum(buffers.values()) < 5 * len(found[-1].prompt)


def test_a_branch_that_loops_ends(replayed):
    nodes = {"a": chatgpt("a", "b", "user", ASK), "b": chatgpt("b", "a", "assistant", ANSWER)}
    assert replayed(write("a.json", [{"mapping": nodes, "current_node": "b"}]))[0][1] == ANSWER


@pytest.mark.parametrize("forms", [CHATS, WITH_TOOLS])
def test_no_odd_value_is_our_fault(forms):
    chance, num_read = random.Random(0), 0
    for name, content in [*forms.items()] * 60:
        odd = with_odd_value(content, chance)
        write(name, odd if isinstance(odd, list) else [odd])
        with contextlib.suppress(InputError):
            num_read += any(
                Corpus([Input(Path(name))], Reading(input_format=name.partition(".")[2])).passages(
                    9
                )
            )
    assert num_read > 15 * len(forms)


def test_a_fork_does_not_answer_again_what_it_has_copied(replayed):
    os.mkdir("all")
    meta, *copied = WITH_TOOLS["codex.jsonl"]
    more = [{"type": "response_item", "payload": it} for it in CHATS["messages.jsonl"][2:]]
    write("all/1.jsonl", [meta, *copied])
    write("all/2.jsonl", [meta | {"payload": {"forked_from_id": "a"}}, *copied, *more])
    write("all/3.jsonl", [meta, *copied])
    answers = [answer for _, answer in replayed("all")]
    assert answers == [answers[0], ANSWER, LAST, answers[0], ANSWER]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("locale.json", {"chat": {"title": "Chat", "messages": "Messages"}}),
        ("errors.json", {"chat": {"title": "Chat"}, "errors": {"messages": []}}),
        ("a.jsonl", [{"type": "llm_call", "input": "q", "output": "Messages"}]),
        ("b.jsonl", [{"type": "message", "from": "Ada", "text": "Messages"}]),
        ("c.jsonl", [{"sessionId": "s", "messages": [{"from": "gpt", "value": "Messages"}]}]),
        ("d.jsonl", [{"prompt": "q", "completion": "Messages", "chat_messages": []}]),
    ],
)
def test_what_only_resembles_a_conversation_is_none(name, content):
    (passage,) = Corpus([Input(Path(write(name, content)))], Reading()).passages(None)
    assert b"essages" in passage.content


def test_requests_to_run_again_are_bounded_and_half_a_character_ends_nothing(replayed):
    turn = [
        {"role": "user", "content": "a" * 9000 + "\ud83d"},
        {"role": "assistant", "content": "b"},
    ]
    write("a.jsonl", [{"role": "system", "content": "s"}, *turn * 20])
    requests = [
        it.fields["messages"] for it in Corpus([Input(Path("a.jsonl"))], Reading()).requests()
    ]
    assert len(requests) == len(replayed("a.jsonl")) == 20 and max(map(len, requests)) < 17
    assert {(it[0]["role"], it[-1]["role"]) for it in requests} == {("system", "user")}


def test_a_message_of_an_unknown_role_is_counted(lookup, model_path):
    odd = [{"role": "narrator", "content": LAST}, {"role": "ASSISTANT", "content": LAST}]
    write("a.jsonl", [*CHATS["messages.jsonl"][:3], *odd])
    outcome = lookup("stats", "-m", model_path, "-f", "a.jsonl", "--json")
    assert outcome.json["n_requests"] == 2 and "1 narrator part" in outcome.err
