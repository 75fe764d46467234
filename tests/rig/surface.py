"""What the manual shows, as facts that must each stay true: flags, the API, routes and JSON keys.

`python -m tests.rig.surface` adds today's facts to tests/promised/facts.txt. A fact leaves that
file only with an upgrade step in CHANGELOG.md.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import typer

from lookup_cli import api
from lookup_cli.cli.main import make_app, run
from lookup_cli.models.hub import fetch_model
from tests.rig.basics import REPO, ROOT, steady
from tests.rig.prompts import REPETITIVE
from tests.rig.servers import CHAT, Server, user

FACTS = Path(__file__).resolve().parents[1] / "promised/facts.txt"
_MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
_SHOWN = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", _MANUAL, re.S))))
_LOGPROB_KEYS = ("token", "logprob", "bytes")
_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}


def flag_facts():
    for name, command in typer.main.get_group(make_app()).commands.items():
        for param in command.params:
            kind = "switch" if getattr(param, "is_flag", False) else "value"
            for flag in (*param.opts, *param.secondary_opts):
                if flag[0] == "-":
                    kind_of = f"{'needed' if param.required else 'optional'} {kind}"
                    yield f"{name} {flag}: {kind_of}{', repeatable' if param.multiple else ''}"


def signature_facts(name, function):
    parameters = [
        p
        for p in inspect.signature(function).parameters.values()
        if p.name[0] != "_" and p.name != "self"
    ]
    yield f"{name} needs {[p.name for p in parameters if _is_needed(p)]}"
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} in place {place}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} by name"


def _is_needed(parameter):
    return parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD


def api_facts():
    for name in api.__all__:
        value = getattr(api, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            continue
        yield from signature_facts(name, value)
        if inspect.isclass(value) and not (
            dataclasses.is_dataclass(value) or issubclass(value, tuple)
        ):
            for method, function in vars(value).items():
                if re.fullmatch("[a-z].*|__(call|iter|enter)__", method) and inspect.isroutine(
                    function
                ):
                    yield from signature_facts(f"{name}.{method}", getattr(value, method))


def key_facts(path, value):
    """Yield the type of each key that the manual names."""
    if isinstance(value, list):
        for item in value:
            yield from key_facts(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            is_any = path.endswith((".sources", ".top_logprobs[]")) and key not in _LOGPROB_KEYS
            inner = f"{path}.{'*' if is_any else key}"
            if item is not None and not is_any and key in _SHOWN:
                yield f"{inner} is {_TYPES[type(item)]}"
            yield from key_facts(inner, item)


def json_facts(model):
    text = ("-m", model, "-p", REPETITIVE)
    Path("tools.json").write_text('[{"name": "ping"}]')
    Path("stdin").write_text("Hello\n")
    for name, line in {
        "create": (*text, "-lcs", "a.lkc"),
        "merge": ("a.lkc", "b.bin"),
        "inspect": ("a.lkc", "-m", model),
        "inspect --after": ("one two", "a.lkc", "-m", model),
        "tokenize": (*text, "-o", "a.npy"),
        "stats": text,
        "stats --compare": text,
        "generate --check": (*text, "-n", 6, "--temp", 0, "--spec-type", "ngram-cache"),
        "generate --tools": ("tools.json", *text, "--tool-choice", "ping", "--temp", 0),
        "generate -i": ("-m", model, "-n", 2, "--spec-type", "none"),
        "generate --batch": ("stdin", "-m", model, "-n", 2, "--spec-type", "none"),
        "bench": (*text, "-n", 4, "--no-peer", "--no-chat"),
        "config": ('{"method": "ngram", "num_speculative_tokens": 5}',),
    }.items():
        with (
            open("stdin") as stdin,
            mock.patch("sys.stdin", stdin),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            assert run([*name.split(), *map(str, line), "--json"], steady()) == 0, name
        yield from key_facts(f"{name} --json", json.loads(printed.getvalue()))


def server_facts(model):
    ping = [{"type": "function", "function": {"name": "ping"}}]
    schema = {"type": "object", "properties": {"a": {}}, "required": ["a"]}
    both = {
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict", "n", "seed"), 2),
        **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty"), 0.5),
        **dict.fromkeys(("frequency_penalty", "repeat_penalty", "repetition_penalty"), 0.5),
        **dict.fromkeys(("top_k", "repeat_last_n", "priority"), 3),
        **dict.fromkeys(("ignore_eos", "cache_prompt", "return_progress"), True),
        **dict.fromkeys(("model", "stop", "cache_salt"), "zz"),
        "logit_bias": {"5": 1},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "json_schema": schema,
        "grammar": 'root ::= "a"',
        "prediction": {"type": "content", "content": "a"},
    }
    chat_fields = {
        **dict.fromkeys(
            ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"), 1
        ),
        "tools": ping,
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"a": 1},
        "reasoning_effort": "none",
        "logprobs": True,
    }
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
    chat, text = {"messages": user("Hi")}, {"prompt": "One, two,"}
    calling = {"tools": ping, "tool_choice": "required", "max_tokens": 40}
    with Server("-m", model, "-c", 512, "-n", 2, "--temp", 0, "--alias", "it") as server:
        for path in ("/health", "/props", "/v1/models", "/v1/models/it", "/v1/models/other"):
            yield from response_facts(f"GET {path}", server.http.get(path))
        for path, body, fields in (
            (CHAT, chat, both | chat_fields),
            ("/v1/completions", text, both | {"echo": True, "best_of": 1, "logprobs": 1}),
        ):
            for name, value in fields.items():
                response = server.http.post(path, json=body | {name: value})
                if response.is_success and "ignored_fields" not in response.json():
                    yield f"POST {path} takes {name}"
        for name, path, body in (
            ("logprobs", CHAT, chat | {"logprobs": True, "top_logprobs": 1, "colour": "red"}),
            ("tools", CHAT, chat | calling),
            ("a schema", CHAT, chat | {"json_schema": schema}),
            ("a mistake", CHAT, chat | {"n": 0}),
            ("too long a prompt", CHAT, {"messages": user("a " * 600)}),
            ("logprobs", "/v1/completions", text | {"logprobs": 1}),
            ("text", "/v1/responses", {"input": "Hi"}),
            ("a mistake", "/v1/responses", {}),
            ("text", "/v1/messages", chat | {"max_tokens": 2}),
            ("a mistake", "/v1/messages", chat),
            ("text", "/completion", text | {"n_probs": 1}),
            ("no marks", "/infill", {"input_prefix": "a", "input_suffix": "b"}),
        ):
            for way, more in (("", {}), (", streamed", streamed)):
                response = server.http.post(path, json=body | more)
                yield from response_facts(f"POST {path} with {name}{way}", response)
        for path, body in {
            "/tokenize": {"content": "Hi"},
            "/detokenize": {"tokens": [5]},
            "/apply-template": chat,
            "/v1/messages/count_tokens": chat,
            "/v1/responses/input_tokens": {"input": "Hi"},
        }.items():
            yield from response_facts(f"POST {path}", server.http.post(path, json=body))
        for name in re.findall(r"^# TYPE (lookup_\w+ \w+)", server.http.get("/metrics").text, re.M):
            yield from [] if "_created" in name else [f"GET /metrics has {name}"]


def response_facts(name, response):
    yield f"{name} gives {response.status_code}"
    chunks = re.findall(r"^data: (\{.*)", response.text, re.M) or [response.text]
    for chunk in chunks:
        yield from key_facts(f"{name}: ", json.loads(chunk))


def facts(model):
    return {*flag_facts(), *api_facts(), *json_facts(model), *server_facts(model)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = facts(fetch_model(REPO)) | set(FACTS.read_text().splitlines())
    FACTS.write_text("".join(f"{fact}\n" for fact in sorted(found)))
