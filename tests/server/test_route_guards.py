"""Every route refuses a malformed body, a wrong key and a foreign origin in the same way."""

import random
import re

import pytest

from tests.rig.bodies import (
    FUNCTION,
    MESSAGES,
    QUESTION,
    RAIN,
    RESPONSES,
    SCHEMA,
    THINKS,
    TOOL,
    with_odd_value,
)
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model

CALL = {"type": "function_call", "call_id": "a", "name": "rain", "arguments": "{}"}
USE = {"type": "tool_use", "id": "a", "name": "rain", "input": {}}
SAMPLED = {
    "stop": ["a"],
    "logit_bias": [[9, -1], ["b", False]],
    "samplers": ["top_k"],
    "n_indent": 1,
    "t_max_predict_ms": 9,
    "n_predict": 1,
}
BODIES = {
    CHAT: {
        "messages": [
            *QUESTION,
            {"role": "assistant", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "a"},
        ],
        "tools": [{"type": "function", "function": RAIN}],
        "reasoning": {"effort": "low"},
        "thinking": THINKS,
        "continue_final_message": False,
        **SAMPLED,
    },
    "/v1/completions": {"prompt": ["a", [9]], "echo": True, "logprobs": 1, **SAMPLED},
    RESPONSES: {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "lookup:YQ=="},
            CALL,
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [
            {"type": "namespace", "name": "a", "description": "a", "tools": [FUNCTION]},
            {
                "type": "custom",
                "name": "b",
                "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'},
            },
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "custom", "name": "b"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 1,
    },
    MESSAGES: {
        "messages": [
            *QUESTION,
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "", "signature": "a"}, USE],
            },
            *user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "text", "text": "a"}],
                    }
                ]
            ),
        ],
        "system": [{"type": "text", "text": "a"}],
        "tools": [TOOL],
        "tool_choice": {"type": "tool", "name": "rain"},
        "thinking": THINKS,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["a"],
        "max_tokens": 1,
    },
    "/completion": {"prompt": [9, "a"], "n_probs": 1, "response_fields": ["timings/a"], **SAMPLED},
    "/infill": {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"text": "a"}],
        **SAMPLED,
    },
    "/tokenize": {"content": "a", "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [9, 10]},
}
OLLAMAS = {"think": "low", "keep_alive": "5m", "num_predict": 1, "stop": ["a"], "stream": False}
BODIES["/api/generate"] = {"prompt": "a", "system": "a", "format": SCHEMA, "raw": False, **OLLAMAS}
BODIES["/api/chat"] = {
    "messages": [
        *QUESTION,
        {"role": "assistant", "thinking": "a", "tool_calls": [{"function": USE}]},
        {"role": "tool", "content": "a", "tool_name": "rain", "images": []},
    ],
    "tools": [{"type": "function", "function": RAIN}],
    "options": {"num_ctx": 9},
    **OLLAMAS,
}
BODIES["/apply-template"], BODIES[f"{MESSAGES}/count_tokens"] = BODIES[CHAT], BODIES[MESSAGES]
BODIES[f"{RESPONSES}/input_tokens"] = BODIES[RESPONSES]


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    marks = [f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle")]
    model = write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama", controls=marks)
    flags = ("-c", 4096, "-n", 2, "-t", 1, "--allowed-hosts", "Host.Docker.Internal")
    with Server(model, *flags, "--api-key", "k", key="k") as up:
        yield up


@pytest.mark.parametrize("path", BODIES)
def test_a_malformed_body_gets_a_400_that_names_the_field(tiny_server, path):
    sound, statuses = BODIES[path], []
    assert tiny_server.http.post(path, json=sound).status_code == 200
    for rng in map(random.Random, range(150)):
        field = rng.choice(list(sound))
        body = sound | {field: with_odd_value(sound[field], rng)}
        response = tiny_server.http.post(path, json=body)
        statuses.append(response.status_code)
        if response.status_code != 200:
            # A tool that is gone or renamed makes the choice of it wrong.
            names = f"{field}|tool_choice" if field == "tools" else field
            error = response.json()["error"]
            said = error if path.startswith("/api") else error["message"]
            assert response.status_code == 400 and re.search(names, said), (
                field,
                body[field],
                said,
            )
    assert 30 < statuses.count(400) < 150


@pytest.mark.parametrize("path", [*BODIES, "/props", "/models", "/chat/completions"])
def test_every_route_has_the_same_guards_and_limits(tiny_server, path):
    def status(content=b"{", **headers):
        method = "GET" if path in ("/props", "/models") else "POST"
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return tiny_server.http.request(
            method, path, content=content * (method == "POST"), headers=named
        ).status_code

    passed = status()
    assert passed in (200, 400)
    assert status(authorization="") == 401
    assert (
        status(authorization="", x_api_key="k") == status(host="host.docker.internal:80") == passed
    )
    assert status(origin="http://a.example") == status(host="a.example") == 403
    assert (status(sec_fetch_site="cross-site"), status(sec_fetch_site="none")) == (403, passed)
    assert passed == 200 or status(b" " * (17 << 20)) == 413
