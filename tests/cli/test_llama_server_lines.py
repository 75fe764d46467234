"""llama-server's flags and variables: each is an option, or is passed over in a note, or refused."""

import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
from typer.main import get_command

from lookup_cli.cli.command_lines.commands import ServerCommand
from lookup_cli.cli.command_lines.foreign_flags import LOAD_FLAGS, SHORTHANDS
from lookup_cli.cli.command_lines.variables import words_for
from lookup_cli.cli.main import make_app
from tests.rig.basics import from_llama_cpp
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model


def llama_servers_flags():
    """Yield each one's spellings, its number of values, and its variable."""
    page = from_llama_cpp("source/tools/server/README.md").read_text()
    table = page.partition("HELP_START")[2].partition("HELP_END")[0]
    for usage, text in re.findall(r"^\| `(-.*?)` \| (.*)", table, re.M):
        flags, values = re.fullmatch(r"((?:-[\w.-]+(?:, )?)+) ?(.*)", usage).groups()
        variable = re.search(r"\(env: (LLAMA_ARG_\w+)\)", text)
        yield flags.split(", "), bool(values) + (values == "START END"), variable and variable[1]


def test_every_flag_and_variable_is_accounted_for():
    options = get_command(make_app("serve")).commands["serve"].params
    names = {flag: it for it in options for flag in (*it.opts, *it.secondary_opts)}
    ours = {flag: it.num_values for flag, it in ServerCommand.foreign.items()}
    ours |= dict.fromkeys((*SHORTHANDS, "-h", "--help"), 0) | dict.fromkeys(LOAD_FLAGS, 1)
    ours |= {flag: int(not it.is_flag) for flag, it in names.items() if flag.startswith("-")}
    theirs = list(llama_servers_flags())
    assert len(theirs) > 250
    assert [flag for flags, count, _ in theirs for flag in flags if ours.get(flag) != count] == []
    for flags, _, variable in theirs:
        if variable:
            (word,) = words_for(variable, "1", ours) or [variable]
            assert word.removesuffix("=1") in flags
    assert not names.keys() & ServerCommand.foreign.keys()


@pytest.mark.parametrize("flag", [it for it in SHORTHANDS if it != "--usage"])
def test_a_preset_stands_for_flags_that_exist(lookup, flag):
    lookup("serve", flag, "--offline", "--port", 0).assert_refused("ggml-org/")


def test_all_refusals_come_at_once(lookup):
    line = "--rpc a:1 --agent --context-shift --tools all --frob 1 2 --slots --control-vector-layer-range 1 2"
    words = [
        "--rpc: a model",
        "--agent, --tools: the server runs no",
        "--context-shift: no",
        "raise -c",
    ]
    lookup("serve", *line.split()).assert_refused(
        *words, "--frob: no such", "--control-vector-layer", status=2
    )


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        *dict.fromkeys(
            ["--no-mmproj", "--slots", "--top-a", "--ctx-size-main", "--lora-base", "--exat-no"]
        ).items(),
        ("--topk", "--top-k"),
        ("--ctx-sise", "--ctx-size"),
        ("--Temp", "--temp"),
    ],
)
def test_a_hint_never_means_something_else(lookup, flag, hint):
    lookup("generate", flag).assert_refused(
        f"did you mean {hint}?" if hint else "see --help", status=2
    )


@pytest.fixture
def generate(lookup):
    write_model("a.gguf", "llama")
    return lambda *flags: lookup("generate", "-p", "abc", "--spec-type", "none", "--json", *flags)


def test_variables_apply_below_flags(generate, lookup, monkeypatch):
    variables = {
        "MODEL": "a.gguf",
        "N_PREDICT": "5",
        "TEMPERATURE": "0",
        "NO_MMAP": "1",
        "TOP_K": "",
    }
    variables |= {"N_PARALLEL": "2", "PORT": "1", "TOOLS": "all"}  # These are for a server.
    expected = generate("-m", "a.gguf", "-n", 5, "--temp", 0).json["tokens"]
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    outcome = generate()
    assert outcome.json["tokens"] == expected
    assert (
        "LLAMA_ARG_MODEL, LLAMA_ARG_NO_MMAP, LLAMA_ARG_N_PREDICT, LLAMA_ARG_TEMPERATURE."
        in outcome.err
    )
    outcome = generate("--predict", 3, "--load-mode", "mmap")
    assert outcome.json["tokens"] == expected[:3]
    assert "environment: LLAMA_ARG_MODEL, LLAMA_ARG_TEMPERATURE." in outcome.err
    generate("-hf", "no/such", "--offline").assert_refused("no/such")
    lookup("serve").assert_refused("--tools", "runs no tools", status=2)
    monkeypatch.setenv("LLAMA_ARG_NO_MMAP", "perhaps")
    generate().assert_refused("LLAMA_ARG_NO_MMAP", "perhaps", status=2)


def test_the_log_file_is_added_to_and_no_other_file_is_damaged(generate):
    Path("log").write_text("earlier\n")
    outcome = generate("-m", "a.gguf", "-n", 2, "-c", 999, "--top-k", "0.0", "--log-file", "log")
    assert "trained on" in outcome.err
    assert re.match(r"earlier\n\d{4}-.* trained on", Path("log").read_text())
    generate("-m", "a.gguf", "--log-file", "a.gguf").assert_refused("a.gguf", "not text")
    generate("-m", "a.gguf", "--log-file", "no/log").assert_refused("no/log", "cannot write")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key-file", "empty"], ["empty", "no key"]),
        (["--api-key-file", "missing"], ["missing"]),
        (["--ssl-key-file", "empty"], ["--ssl-cert-file"]),
        (["--ssl-key-file", "empty", "--ssl-cert-file", "empty"], ["empty", "PEM"]),
        (["--chat-template", "chatmll"], ["--chat-template", "chatml, "]),
        (["--chat-template", "empty"], ["--chat-template-file"]),
        (["--chat-template-kwargs", "[1]"], ["--chat-template-kwargs", "object"]),
        (["--chat-template-kwargs", '{"enable_thinking": false}', "-rea"], ["clashes"]),
        (["--api-prefix", "llm"], ["--api-prefix"]),
        (["--host", "127.0.0.1,::1"], ["--host", "one"]),
        (["-lm", "fast"], ["-lm", "mmap+mlock"]),
    ],
)
def test_bad_server_settings(lookup, flags, words):
    Path("empty").write_text("# none yet\n")
    outcome = lookup("serve", "-m", write_model("a.gguf", "llama"), "--port", 0, *flags)
    outcome.assert_refused(*words, status=outcome.status or 2)


THINKING = """{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}
{{- '[' ~ colour ~ ' ' ~ reasoning_effort ~ ' ' ~ clear_thinking ~ ']' }}<s>assistant:<think>
{%- if enable_thinking is false %}</think>{% endif %}"""


def test_a_servers_line_sets_the_defaults_of_its_requests():
    Path("keys").write_bytes(b"\xef\xbb\xbf# ours\r\none\r\n\r\n two \r\n")
    line = """--api-key-file keys --api-prefix /llm/ -a first,second --reasoning-format none -n 30
        --reasoning-effort low --reasoning-preserve --reasoning-budget 2 --reasoning-budget-message STOP
        --no-cache-prompt --no-prefill-assistant -l 101+99 -r bbb --cors-origins localhost --slots
        --mmproj none.gguf --log-colors --spec-type none -ctkd q8_0"""
    variables = json.dumps({"colour": "red", "enable_thinking": False})
    flags = ["--chat-template", THINKING, "--chat-template-kwargs", variables, *line.split()]
    with Server("-m", write_model("a.gguf", "llama"), *flags, key="two") as server:

        def post(route, messages=user("abc" * 30), **fields):
            return server.http.post(f"/llm{route}", json={"messages": messages, **fields}).json()

        assert post("/apply-template")["prompt"].endswith(
            "[red low False]<s>assistant:<think></think>"
        )
        asked = post("/apply-template", reasoning_effort="high", chat_template_kwargs={"colour": 1})
        assert asked["prompt"].endswith("[1 high False]<s>assistant:<think>")
        begun = [*user("a"), {"role": "assistant", "content": "So"}]
        assert "So</s>" in post("/apply-template", begun)["prompt"]
        for _ in range(2):
            reply = post(CHAT, enable_thinking=True)
        assert reply["choices"][0]["message"]["content"] == "<think>bbSTOP"
        assert (reply["model"], reply["timings"]["cache_n"]) == ("first", 0)
        parsed = post(CHAT, enable_thinking=True, reasoning_format="deepseek")["choices"][0]
        assert (parsed["message"]["reasoning_content"], parsed["finish_reason"]) == (
            "bbSTOP",
            "stop",
        )
        assert server.http.get("/v1/models").status_code == 404
        assert httpx.get(f"{server.url}/llm/v1/models").status_code == 401
        assert httpx.get(f"{server.url}/llm/health").status_code == 200
    expected = (
        "--slots, --mmproj, --log-colors: no effect on `lookup serve`. Images, audio and video"
    )
    assert server.lines[0].startswith(expected)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_https_with_a_built_in_template_and_a_grammar():
    making = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    )
    subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), *subject.split()], check=True, capture_output=True)
    flags = ["--ssl-key-file", "key", "--ssl-cert-file", "cert", "--spec-type", "none"]
    flags += ["--chat-template", "chatml", "--grammar", 'root ::= "fed"']
    with Server("-m", write_model("a.gguf", "llama"), *flags) as server:
        trust = ssl.create_default_context(cafile="cert")
        http = httpx.Client(base_url=f"https://127.0.0.1:{server.port}", verify=trust, timeout=60)
        prompt = http.post("/apply-template", json={"messages": user("a\0b")}).json()["prompt"]
        assert prompt == "<|im_start|>user\na\0b<|im_end|>\n<|im_start|>assistant\n"
        reply = http.post(
            CHAT, json={"messages": user("a"), "mirostat": 2, "samplers": "kt"}
        ).json()
        assert (reply["choices"][0]["message"]["content"], reply.get("ignored_fields")) == (
            "fed",
            None,
        )
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
