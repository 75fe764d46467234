"""Every field, item and block of the clients' request types is used, refused or listed."""

import collections.abc
import functools
import typing
from typing import Required

import anthropic.types
import anthropic.types.beta
import openai.types
import pytest
from typing_extensions import get_type_hints, is_typeddict

from cache_formats.support.errors import InputError
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.engine.request import Request
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.protocol import bodies
from lookup_cli.protocol.apis import APIS
from lookup_cli.protocol.host import Host
from tests.rig.basics import steady_model
from tests.rig.servers import CHAT, user
from tests.rig.tiny_models import write_model

TEMPLATE = (
    "{# <think> </think> reasoning_effort #}{% for m in messages %}{{ m.content }}{% endfor %}"
)
TOOL = {"type": "function", "name": "a", "parameters": {"type": "object"}}
OTHER = {**TOOL, "name": "other"}
MESSAGES = {"messages": user("Hi"), "max_tokens": 9, "tools": [{"name": "a"}, {"name": "other"}]}
TYPES = {
    "chat": (
        CHAT,
        openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
        {"messages": user("Hi"), "tools": [TOOL, OTHER]},
    ),
    "completions": (
        "/v1/completions",
        openai.types.completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": "Hi"},
    ),
    "responses": (
        "/v1/responses",
        openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
        {"input": user("Hi"), "tools": [TOOL, OTHER]},
    ),
    "messages": (
        "/v1/messages",
        anthropic.types.message_create_params.MessageCreateParamsStreaming,
        MESSAGES,
    ),
    "beta messages": (
        "/v1/messages",
        anthropic.types.beta.message_create_params.MessageCreateParamsStreaming,
        MESSAGES,
    ),
}
# After these, giving a tool back makes a difference.
TAKING_AWAY = {
    "/v1/responses": [{"type": "configuration_update", "tools": {"remove": [{"name": "a"}]}}],
    "/v1/messages": user([{"type": "tool_removal", "tool": {"name": "a"}}]),
}
# These only identify things. docs/serving.md says so.
LABELS = {"model", "id", "call_id", "status", "phase", "signature", "strict"}
# These shape the response, and other tests hold them to that.
FOR_THE_RESPONSE = {
    "stream",
    "include_usage",
    "echo",
    "n",
    "store",
    "metadata",
    "display",
    "best_of",
}
# A schema's name is a label too, and a result's repeats that of its call.
SAID_TWICE = {
    ("json_schema", "name"),
    ("function_call_output", "name"),
    ("function_call_output", "namespace"),
}
# These values ask for nothing, or for what is the default.
EMPTY = [{}, [{}], {"format": {"type": "text"}}, {"type": "configuration_update"}]
EMPTY += [{"type": kind} for kind in ("text", "auto", "local")]


def alternatives(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union or origin is type(int | str):
        return [one for inner in arguments for one in alternatives(inner)]
    return [] if kind is type(None) else [kind]


@functools.cache
def members(kind):
    """Return each key's type, and whether it is required."""
    marked = get_type_hints(kind, include_extras=True)
    return {
        key: (inner, typing.get_origin(marked[key]) is Required or key in ("type", "role"))
        for key, inner in get_type_hints(kind).items()
    }


def item_type(kind):
    origin = typing.get_origin(kind)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence)
    return typing.get_args(kind)[0] if is_list or "Sequence" in str(origin) else None


def samples(kind):
    """Return some values of a type, which is no union."""
    if is_typeddict(kind):
        required = {key: inner for key, (inner, is_so) in members(kind).items() if is_so}
        least = {key: samples(alternatives(inner)[0])[0] for key, inner in required.items()}
        least |= {"content": "said"} if least.get("role") == "system" else {}
        least |= {"text": least["type"]} if least.get("text") == "a" else {}
        return [least, *[least | {"name": "other"}] * ("name" in least)]
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))[:8]
    if inner := item_type(kind):
        return [[value] for value in samples(alternatives(inner)[0])]
    known = {str: ["a", "other"], int: [1, 2], float: [0.5, 0.25], bool: [True, False]}
    return known.get(kind, [{"type": "object"}, {"type": "string"}])


def changes(kind, depth=0):
    """Yield a name, a value without that field or part, and values with it."""
    for one in alternatives(kind) if depth < 9 else ():
        if inner := item_type(one):
            for part in filter(is_typeddict, alternatives(inner)):
                least = samples(part)[0]
                if least not in EMPTY:
                    yield [least.get("type") or least.get("role") or ""], [], [[least]]
            for path, without, given in changes(inner, depth + 1):
                yield path, [without], [[value] for value in given]
        elif is_typeddict(one):
            least = samples(one)[0]
            for key, (inner, _) in members(one).items():
                for way in alternatives(inner):
                    given = [least | {key: value} for value in samples(way)]
                    if (
                        key not in ("type", "role")
                        and given != [least]
                        and samples(way)[0] not in EMPTY
                    ):
                        yield [least.get("type", ""), key], least, given
                for path, without, given in changes(inner, depth + 1):
                    above = [least.get("type", ""), key, *path]
                    yield above, least | {key: without}, [least | {key: it} for it in given]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama")
    model = steady_model(path, Engine(threads=1), TemplateSource(TEMPLATE, "template"))
    return Host(model, Request(sampling=Sampling(seed=7)), "a")


def outcome(host, route, body):
    """Return the refusal, or else what the model would get and what is listed."""
    try:
        read = APIS[route][0].read(body)
        return "", [request.fingerprint for request in read.requests(host)], read.ignored
    except InputError as error:
        return str(error), None, []


def is_accounted_for(host, route, base, path, without, given, before):
    def body_with(value):
        is_history = path[0] in ("messages", "input") and isinstance(value, list)
        return base | {
            path[0]: [*user("Hi"), *before, *value, *user("So?")] if is_history else value
        }

    _, asked, listed_anyway = outcome(host, route, body_with(without))
    for refusal, other, listed in (outcome(host, route, body_with(value)) for value in given):
        is_named = any(name in refusal for name in path) or set(map(last_name, listed)) & set(path)
        if is_named or (not refusal and (other, listed) != (asked, listed_anyway)):
            return True
    return False


def unaccounted(host, route, kind, base):
    for field, (inner, _) in members(kind).items():
        ways = (samples(way) for way in alternatives(inner))
        whole = [([], base.get(field), values) for values in ways if values[0] not in EMPTY]
        for path, without, given in [*whole, *changes(inner)]:
            path = [field, *filter(None, path)]
            is_label = path[-1] in LABELS or tuple(path[-2:]) in SAID_TWICE
            if not (is_label or FOR_THE_RESPONSE.intersection(path)) and not any(
                is_accounted_for(host, route, base, path, without, given, before)
                for before in ([], TAKING_AWAY.get(route, []))
            ):
                yield " > ".join(path)


def last_name(entry):
    """`"input.caller"` and `"tools: mcp"` name `caller` and `mcp`."""
    return entry.replace(": ", ".").rpartition(".")[2]


@pytest.mark.parametrize("name", TYPES)
def test_nothing_is_dropped_in_silence(host, name):
    assert sorted(set(unaccounted(host, *TYPES[name]))) == []


def test_the_walk_would_notice(host, monkeypatch):
    monkeypatch.setattr("lookup_cli.protocol.bodies.Fields.ignore", lambda *_: None)
    found = set(unaccounted(host, *TYPES["messages"]))
    assert {"service_tier", "messages > content > text > citations"} <= found


def test_no_declared_setting_is_also_listed_as_ignored_or_refused():
    settings = Sampling.settings()
    names = {*settings, *(name for entry in settings.values() for name in entry.api_names)}
    assert not names & {*bodies._HARMLESS, *bodies._NEUTRAL}
