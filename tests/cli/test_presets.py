"""Preset files: the user's own, and llama-server's."""

import gc
import os
from pathlib import Path

import pytest

from cache_formats.cache import Cache
from lookup_cli.cli.chat.chat import Chat
from lookup_cli.llama.gguf_model import GgufModel
from tests.rig.servers import Server
from tests.rig.tiny_models import write_model

CLEAN = "version = 1\n[*]\nn = 4\ntemp = 0\nport = 1\n[a]\nn-predict = 6\n[mine]\nmodel = b.gguf\n"


@pytest.fixture
def presets(monkeypatch):
    write_model("a.gguf", "llama")
    write_model("b.gguf", "llama", seed=1)
    monkeypatch.setenv("LOOKUP_PRESETS", "presets.ini")
    return lambda text, encoding="utf-8": Path("presets.ini").write_bytes(text.encode(encoding))


@pytest.fixture
def generate(lookup):
    return lambda *flags: lookup("generate", "-p", "abc", "--spec-type", "none", "--json", *flags)


def test_flags_then_variables_then_a_section_then_all(presets, generate, monkeypatch):
    presets("")
    a, b = (generate("-m", it, "-n", 9, "--temp", 0).json["tokens"] for it in ("a.gguf", "b.gguf"))
    presets(CLEAN)
    assert (outcome := generate("-m", "a.gguf")).json["tokens"] == a[:6]
    assert "From presets.ini: --n-predict, --temp." in outcome.err
    assert generate("-m", "b.gguf").json["tokens"] == generate("-m", "MINE").json["tokens"] == b[:4]
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "7")
    assert generate("-m", "a.gguf").json["tokens"] == a[:7]
    assert generate("-m", "a.gguf", "-n", 8).json["tokens"] == a[:8]
    presets(f"model = mine\n{CLEAN}")
    assert generate().json["tokens"] == b[:7] and generate("-m", "a.gguf").json["tokens"] == a[:7]


def test_the_file_is_found_in_the_users_config_folder(presets, generate, monkeypatch, tmp_path):
    monkeypatch.delenv("LOOKUP_PRESETS")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    os.mkdir("lookup")
    Path("lookup/presets.ini").write_text(CLEAN)
    assert generate("-m", "a.gguf").json["n_predict"] == 6


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.upper().replace("B.GGUF", "b.gguf"), "utf-8"),
        (CLEAN.replace("\n", " ; why\n\n  # how\n\t"), "utf-8"),
        (
            '[ * ]\n--temp="0"\n[a.gguf]\nn=1\nLLAMA_ARG_N_PREDICT=6\nflash_attn=true\njinja=true',
            "utf-8",
        ),
    ],
)
def test_a_file_as_people_save_it(presets, generate, text, encoding):
    presets(CLEAN)
    expected = generate("-m", "a.gguf").json["tokens"]
    presets(text, encoding)
    assert generate("-m", "a.gguf").json["tokens"] == expected


def test_a_section_turns_off_what_all_have_on(presets, generate):
    presets("[*]\nn = 1\ncheck = true\n[a]\ncheck = false\n")
    assert "check" in generate("-m", "b.gguf").json and "check" not in generate("-m", "a.gguf").json


@pytest.mark.parametrize(
    ("text", "words", "status"),
    [
        ("[a]\n\nc 512", ["presets.ini: line 3"], 1),
        ("[a]\nctx-sise = 9", ["presets.ini: [a]", "did you mean --ctx-size"], 2),
        ("[*]\nmlock = perhaps", ["presets.ini: [*]", "mlock", "perhaps"], 2),
        ("[a]\nc =", ["presets.ini: [a]", "needs a value"], 2),
        ("[a]\nc = many", ["presets.ini: [a]", "-c", "integer"], 2),
        ("[*]\ntop-p = 7", ["presets.ini: [*]", "--top-p", "7"], 2),
        ("[a]\ncontext-shift = 1", ["presets.ini: [a]", "raise -c"], 2),
    ],
)
def test_a_bad_file_is_named(presets, generate, lookup, monkeypatch, text, words, status):
    presets(text)
    generate("-m", "a.gguf").assert_refused(*words, status=status)
    monkeypatch.setenv("LOOKUP_PRESETS", "")
    line = "serve", "--port", 0, "--models-dir", ".", "--models-preset", "presets.ini"
    lookup(*line).assert_refused("presets.ini", *words, status=status)


def test_llama_servers_file_as_it_is(presets):
    presets("[*]\nseed = 4\ntop-k = 1\nsys = For the chat.\n")
    Path("models.ini").write_text(
        "version = 1\n\n[*]\nc = 1024\ntop-k = 2\nhost = 0.0.0.0\njinja = true\n\n"
        "[a]\nc = 512\nmmproj = none.gguf\nload-on-startup = true\nstop-timeout = 20\n"
        "alias = first, one\nno-mmap = false\ntemp = 0.1\n"
        "[org/later-GGUF:Q8_0]\nLLAMA_ARG_CACHE_RAM = 0\n[b]\nmodel = a.gguf\n[typo]\nc = 9\n"
    )
    flags = "--models-preset", "models.ini", "--models-dir", ".", "--temp", 0.5
    with Server(*flags, "--spec-type", "none", "--no-models-autoload", "--no-webui") as server:
        assert [it.id for it in server.client.models.list()] == ["a", "b", "org/later-GGUF:Q8_0"]
        assert server.loaded() == ["a"] and server.http.get("/").status_code == 404
        own = server.http.get("/props?model=one").json()["default_generation_settings"]["params"]
        assert [own[it] for it in ("n_ctx", "top_k", "seed", "temperature")] == [512, 2, 4, 0.5]
        assert "/models/load" in server.http.post("/tokenize", json={"model": "b"}).text
        assert server.http.post("/models/load", json={"model": "b"}).json()["success"]
        assert server.http.get("/props?model=b").json()["model_path"] == "a.gguf"
        assert server.http.post("/models/unload", json={"model": "a"}).json()["success"]
        assert server.loaded() == ["b"]
        refusal = server.http.post("/models/load", json={"model": "org/later-GGUF:Q8_0"})
        assert "is not downloaded" in refusal.text
        log = server.stop()[1]
    for words in (
        "--host: no effect",
        "--jinja: no effect",
        "are not read",
        "[typo]: names no model",
    ):
        assert log.count(words) == 1


def test_the_chat_goes_on_with_another_model(presets, piped, model_path):
    presets("[*]\nlcd = mine.lkc\n[a]\nignore-eos = on\ntop-k = 7\n[small]\nmodel = b.gguf\n")
    lines = ["Hello", "/set top-p 0.5", "/model", "/model a.gguf", "/set", "abc", "/save chat.json"]
    outcome = piped(lines, "--json", "--spec-type", "ngram-cache")
    first, second = outcome.json["turns"]
    assert "  small\n" in outcome.err and "top-k=7, top-p=0.5" in outcome.err
    assert set(second["text"]) <= set("abcdef") and second["n_prompt"] > len(first["text"])
    assert Path("chat.json").read_text().count('"assistant"') == 2
    (sibling,) = Path().glob("mine.*.lkc")
    assert Cache(Path("mine.lkc")).vocabulary.size == 49152 > Cache(sibling).vocabulary.size
    piped(["/model none.gguf"], model="a.gguf").assert_refused("none.gguf")


def test_the_model_before_is_freed(presets, piped, monkeypatch):
    presets("")
    loaded = []

    def lines(_reading):
        yield from ("abc", "/model b.gguf", "abc", "/model b.gguf")
        models = (it for it in gc.get_objects() if type(it) is GgufModel)
        loaded.extend(it.path.name for it in models if not it.path.is_absolute())

    gc.collect()
    monkeypatch.setattr("lookup_cli.cli.chat.keyboard.piped_lines", lines)
    before = sum(type(it) is GgufModel and not it.path.is_absolute() for it in gc.get_objects())
    assert piped([], model="a.gguf").status == 0 and len(loaded) <= before + 1


def test_a_section_with_a_model_of_its_own_is_for_that_model_alone(presets, generate):
    os.mkdir("other")
    write_model("other/a.gguf", "llama")
    presets("[*]\nn = 2\n[a]\nmodel = a.gguf\nn = 3\n[twin]\nmodel = a.gguf\n")
    for name, count in ("a", 3), ("./a.gguf", 3), ("twin", 2), ("other/a.gguf", 2):
        assert generate("-m", name).json["n_predict"] == count
    generate("-m", "mistyped/a.gguf").assert_refused("mistyped/a.gguf")
    generate("-hf", "user/a", "--offline").assert_refused("user/a")


def test_a_key_that_would_not_guard_the_server_is_refused(presets, lookup):
    presets("[a]\napi-key = k\n")
    for more in (), ("--sleep-idle-seconds", 9):
        outcome = lookup("serve", "--port", 0, "-m", "a.gguf", *more)
        outcome.assert_refused("presets.ini: [a]", "--api-key", "[*]", status=2)


def test_after_a_model_that_does_not_load_the_one_before_is_back(presets, piped, monkeypatch):
    presets("")
    Path("broken.gguf").write_bytes(Path("a.gguf").read_bytes()[:9000])
    run = Chat.run
    monkeypatch.setattr(Chat, "run", lambda *given, **_: run(*given, on_terminal=True))
    outcome = piped(["abc", "/model broken.gguf", "/retry"], "--json", model="a.gguf")
    first, again = outcome.json["turns"]
    assert "broken.gguf: cannot load" in outcome.err and first["tokens"] == again["tokens"]
