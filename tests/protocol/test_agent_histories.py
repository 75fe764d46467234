"""What agents put into their requests reaches the model, and their prefixes stay the same."""

import itertools
import json
import logging
import re

import pytest
from openai.types.responses import Response

from cache_formats.support.errors import InputError
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.engine.prompts import chat_text
from lookup_cli.engine.request import Request
from lookup_cli.llama.settings import Engine
from lookup_cli.protocol.apis import APIS
from lookup_cli.protocol.host import Host, ItemStore
from tests.rig.basics import from_llama_cpp, steady_model
from tests.rig.bodies import FUNCTION, MESSAGES, QUESTION, RESPONSES, TOOL
from tests.rig.families import record
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model

IMAGE = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
SNOW = {"type": "function", "name": "snow", "parameters": record(depth={"enum": [7]})}
USE = {"type": "tool_use", "id": "a", "name": "rain", "input": {"city": "Oslo"}}


@pytest.fixture(scope="module")
def asking(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama")

    def ask(route, template="Qwen3.5-4B", **fields):
        """Return the prompt, what is listed, and the request."""
        source = TemplateSource(from_llama_cpp(f"{template}.jinja").read_text(), template)
        host = Host(steady_model(path, Engine(threads=1), source), Request(), "a")
        body = APIS[route][0].read(fields | ({"max_tokens": 1} if route == MESSAGES else {}))
        (request,) = body.requests(host)
        forms = host.model.forms
        return forms.template.as_shown(chat_text(request, forms).text), body.ignored, request

    return ask


@pytest.fixture(scope="module")
def server(model_path):
    flags = ("-m", model_path, "-c", 2048, "--temp", 0, "-n", 120, "--api-key", "k,other")
    with Server(*flags, key="k") as up:
        yield up


def result(*blocks, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(blocks), **more}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def test_documents_search_results_and_errors_are_read(asking):
    def document(text):
        return {"type": "document", "title": "Notes", "source": {"type": "text", "data": text}}

    found = {"type": "search_result", "source": "wiki", "title": "Fjords", "content": "Deep."}
    turns = [
        *user([document("Wet.")]),
        assistant(USE),
        *user([result(found, document("Cold."), is_error=True)]),
    ]
    prompt, listed, _ = asking(MESSAGES, messages=turns)
    assert "Notes\nWet." in prompt and "Error: Fjords\nwiki\nDeep.\nNotes\nCold." in prompt
    file = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,RHJ5"}
    assert "a.txt\nDry" in asking(RESPONSES, input=user([file]))[0] and not listed


def test_only_an_attachment_that_was_just_sent_is_refused(asking):
    for turns in (
        [*user([IMAGE]), assistant({"type": "text", "text": "No."}), *QUESTION],
        [*user([IMAGE]), *QUESTION],
        [*QUESTION, assistant(USE), *user([result(), IMAGE])],
    ):
        prompt, listed, _ = asking(MESSAGES, messages=turns)
        assert ("only text is read: image" in prompt, listed) == (True, ["messages: image"])
    with pytest.raises(InputError, match="type image"):
        asking(MESSAGES, messages=[*QUESTION, *user([IMAGE])])


@pytest.mark.parametrize(
    "fields",
    [
        {"thread": {"type": "continue", "previous_message_id": "a"}},
        {"compaction": {"type": "summarize"}},
    ],
)
def test_a_conversation_that_is_kept_elsewhere_is_refused(asking, fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        asking(MESSAGES, messages=QUESTION, **fields)


@pytest.mark.parametrize("name", ["think", "thinking", "reasoning", "enable_thinking"])
def test_reasoning_is_switched_off_by_any_name(asking, name):
    assert asking(CHAT, messages=QUESTION, **{name: False})[0].rstrip().endswith("</think>")
    assert asking(CHAT, messages=QUESTION, **{name: True})[0].rstrip().endswith("<think>")


def test_agents_messages_and_updates_are_read(asking):
    said = {"type": "agent_message", "author": "lead", "recipient": "aide", "content": "Count."}
    change = {"add": [{"definition": SNOW}], "remove": [{"type": "function", "name": "rain"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "tools": change}
    prompt, listed, request = asking(RESPONSES, input=[said, update], tools=[FUNCTION])
    assert "Message from lead to aide:\nCount." in prompt and not listed
    assert (request.reasoning, list(request.tools.schemas())) == ("off", ["snow"])


def test_tools_that_come_later_leave_the_prefix_alone(asking):
    search = {"type": "tool_search", "execution": "client"}
    first = [{"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, *QUESTION]
    ids = {"call_id": "a", "execution": "client"}
    later = [
        {"type": "tool_search_call", "arguments": {"query": "snow"}, **ids},
        {"type": "tool_search_output", "tools": [SNOW], **ids},
    ]
    before = asking(RESPONSES, input=first, tools=[search])[0]
    after, listed, request = asking(RESPONSES, input=first + later, tools=[search])
    assert "By city." in before and after.startswith(before.removesuffix("<think>\n"))
    assert "depth" in after and not listed
    assert list(request.tools.schemas()) == ["tool_search", "rain", "snow"]


@pytest.mark.parametrize(
    "template", ["deepseek-ai-DeepSeek-V4", "Qwen3.5-4B", "openai-gpt-oss-120b"]
)
def test_a_system_note_stays_where_it_was_sent(asking, template):
    thought = {"type": "thinking", "thinking": "Ask.", "signature": ""}
    step = [assistant(thought, USE), *user([result({"type": "text", "text": "Wet."})])]
    turns, prompts = list(QUESTION), []
    for more in (step, [*step, {"role": "system", "content": "Mind the time."}], step, step):
        turns += more
        prompts.append(
            asking(MESSAGES, template, system="Be brief.", messages=turns, tools=[TOOL])[0]
        )
    for before, after in itertools.pairwise(prompts):
        assert after.startswith(before[:-12])
    assert [prompt.count("Mind the time.") for prompt in prompts] == [0, 1, 1, 1]


def test_a_clients_stamp_changes_no_prompt(asking):
    def prompt(*texts):
        system = [{"type": "text", "text": text} for text in (*texts, "Be brief.")]
        return asking(MESSAGES, system=system, messages=QUESTION)[0]

    stamp = "x-anthropic-billing-header: cc_version=3.0.1.{0}; cc_entrypoint=sdk; cch={0};"
    assert prompt(stamp.format("a1")) == prompt(stamp.format("b2c")) == prompt()


def test_the_date_can_be_pinned_and_a_parting_is_logged(lookup):
    model = write_model("a.gguf", "llama", template="{{ strftime_now('%d %B %Y') }} {{ messages }}")
    flags = ("-m", model, "--chat", "-p", "a", "-n", 1, "--display-prompt", "--chat-template-date")
    assert "29▁February▁2024" in lookup(*flags, "2024-02-29").out
    lookup(*flags, "Monday").assert_refused("--chat-template-date", "2026-01-31", status=2)
    with open("a.jsonl", "w") as file:
        for day in ("2024-02-29", "2025-02-28", "2025-03-28"):
            asked = {"messages": QUESTION, "chat_template_kwargs": {"chat_template_date": day}}
            print(json.dumps(asked), file=file)
    log = lookup("-m", model, "--batch", "a.jsonl", "-np", 1, "-n", 1, "-v").err
    logging.getLogger("lookup").setLevel(logging.INFO)
    places = list(map(int, re.findall(r"parts from what is cached at token (\d+)", log)))
    assert len(places) == 3 and places[2] > places[1] > 0


@pytest.mark.parametrize(
    ("tool", "field", "output"),
    [
        ({"type": "local_shell"}, "action", "tulip"),
        ({"type": "shell"}, "action", [{"stdout": "tulip", "outcome": {"exit_code": 0}}]),
        ({"type": "apply_patch"}, "operation", "tulip"),
    ],
)
def test_tools_that_the_client_runs_are_called_in_their_own_form(
    server, asking, tool, field, output
):
    asked = {"input": user("Make the file a.txt, or list the files."), "tools": [tool]}
    found = server.http.post(
        RESPONSES, json=asked | {"tool_choice": "required", "parallel_tool_calls": False}
    ).json()
    call = found["output"][-1]
    assert (call["type"], "ignored_fields" in found) == (f"{tool['type']}_call", False)
    assert Response.model_validate(found).output[-1].call_id and call[field]
    asked["input"] += [
        call,
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output},
    ]
    prompt, listed, _ = asking(RESPONSES, **asked)
    assert f"<function={tool['type']}>" in prompt and "tulip" in prompt and not listed


def test_anthropics_own_tools_are_offered_or_refused(asking):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "edit"},
    ]
    prompt, listed, request = asking(MESSAGES, messages=QUESTION, tools=tools)
    assert (list(request.tools.schemas()), "old_str" in prompt, listed) == (
        ["bash", "edit"],
        True,
        [],
    )
    with pytest.raises(InputError, match="reads images"):
        asking(
            MESSAGES, messages=QUESTION, tools=[{"type": "computer_20250124", "name": "computer"}]
        )


@pytest.mark.parametrize("template", [None, "Qwen3.5-4B", "google-gemma-4-31B-it"])
def test_a_custom_tools_grammar_is_enforced(lookup, model_path, template):
    grammar = 'start: "Say \\"" word "\\"" LF ("+" word LF)~2 "\\\\end"\nword: /[a-z]{1,6}/\n%import common.LF'
    form = {"type": "grammar", "syntax": "lark", "definition": grammar}
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "say", "format": form}]}
    body |= {"tool_choice": {"type": "custom", "name": "say"}, "reasoning": {"effort": "none"}}
    with open("a.jsonl", "w") as file:
        json.dump({"url": RESPONSES, "body": body}, file)
    flags = ("--chat-template-file", from_llama_cpp(f"{template}.jinja")) if template else ()
    found = lookup("-m", model_path, "--batch", "a.jsonl", "--temp", 0, "-n", 99, *flags).json
    said = found["response"]["output"][-1]["input"]
    assert re.fullmatch(r'Say "[a-z]+"\n(\+[a-z]+\n){2}\\end', said)


def test_item_references_are_resolved_for_the_same_key_and_salt(server):
    def post(items, key="k", **fields):
        body = {"input": items, "max_output_tokens": 6, **fields}
        return server.http.post(RESPONSES, json=body, headers={"Authorization": f"Bearer {key}"})

    (item,), (unstored,) = (post(QUESTION, store=store).json()["output"] for store in (True, False))
    reference = {"type": "item_reference", "id": item["id"]}
    whole, named = (post([*QUESTION, it, *QUESTION]).json() for it in (item, reference))
    assert whole["output"][0]["content"] == named["output"][0]["content"]
    assert whole["usage"]["input_tokens"] == named["usage"]["input_tokens"]
    for refused in (
        post([reference], key="other"),
        post([reference], cache_salt="a"),
        post([reference | {"id": unstored["id"]}]),
    ):
        assert refused.status_code == 400 and "item_reference" in refused.text


def test_the_item_store_is_bounded(monkeypatch):
    monkeypatch.setattr("lookup_cli.protocol.host.MAX_STORED_BYTES", 4000)
    store = ItemStore()
    for number in range(9):
        store.put(None, {"id": str(number), "text": "a" * 1000})
        store.get(None, "0")
    assert [number for number in range(9) if store.get(None, str(number))] == [0, 7, 8]


def test_a_streamed_overflow_is_a_failed_response(server):
    *_, last = server.client.responses.create(model="a", input="one more " * 3000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_an_inexact_server_says_so_in_each_answer(server):
    assert server.http.get("/props").json()["inexact"] is None
    flags = ("--kernels", "llama", "-np", 2, "-n", 2, "-t", 1, "--spec-type", "ngram-cache")
    with Server(write_model("a.gguf", "llama"), *flags) as inexact:
        assert inexact.http.get("/props").json()["inexact"]
        for route, body in (
            (CHAT, {"messages": QUESTION}),
            (RESPONSES, {"input": "a"}),
            (MESSAGES, {"messages": QUESTION, "max_tokens": 2}),
            ("/completion", {"prompt": "a"}),
        ):
            for streams in (False, True):
                assert (
                    '"inexact": "' in inexact.http.post(route, json=body | {"stream": streams}).text
                )
