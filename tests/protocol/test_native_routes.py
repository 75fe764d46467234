"""llama-server's own routes, and its fields on OpenAI's."""

import json

import numpy as np
import pytest

from lookup_cli.llama.context import Context
from lookup_cli.llama.logits import logprobs_of
from lookup_cli.llama.settings import Engine
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model

DAYS = [*user("List the days of the week."), {"role": "assistant", "content": "Monday, Tuesday,"}]


@pytest.fixture(scope="module")
def server(model_path):
    with Server("-m", model_path, "-c", 1024, "--temp", 0, "-n", 12) as up:
        yield up


@pytest.fixture
def post(server):
    return lambda path, **body: server.http.post(path, json=body).json()


def test_completion(server, post):
    asked = {"prompt": "One, two, three,", "return_tokens": True, "n_probs": 2}
    whole = post("/completion", **asked)
    assert whole["content"] == post("/completions", prompt=asked["prompt"])["choices"][0]["text"]
    assert (whole["stop_type"], whole["tokens_predicted"], whole["stop"]) == ("limit", 12, True)
    assert [p["top_logprobs"][0]["id"] for p in whole["completion_probabilities"]] == whole[
        "tokens"
    ]
    lines = server.http.post("/completion", json=asked | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    fields = ["content", "stopping_word", "timings/cache_n", "gone"]
    mixed = [*post("/tokenize", content="One, two,")["tokens"], " three,"]
    stopped = post("/completion", prompt=mixed, stop=["five"], response_fields=fields)
    assert stopped == {"content": " four, ", "stopping_word": "five", "timings/cache_n": 5}
    assert [result["index"] for result in post("/completion", prompt=["a", "b"])] == [0, 1]
    assert post("/completion", prompt="a " * 2000)["error"]["type"] == "exceed_context_size_error"
    assert post("/infill", input_prefix="a", input_suffix="")["error"]["code"] == 400


def test_a_code_completion_ends_at_its_indentation_or_its_time(post):
    def content(text, **fields):
        return post(
            "/completion",
            prompt="def f():",
            grammar=f"root ::= {json.dumps(text)}",
            n_predict=40,
            **fields,
        )["content"]

    code = " a\n    b\n\n     c\n  d\n    e"
    assert content(code, n_indent=4) == " a\n    b\n\n     c\n  "
    assert content(code, t_max_predict_ms=1e-3).rstrip() == " a"
    assert content(code, t_max_predict_ms=1e6, n_indent=2) == code


def test_only_the_listed_samplers_apply(post):
    def content(*samplers):
        return post(
            "/completion", prompt="Once", temperature=9, top_k=1, seed=1, samplers=samplers
        )["content"]

    assert content("top_k", "dry", "infill") == post("/completion", prompt="Once")["content"]
    assert content("top_k", "temperature") != content("temperature")


def test_infill_lays_out_other_files_and_drafts_from_what_does_not_fit():
    marks = [
        *(f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle")),
        "<|repo_name|>",
        "<|file_sep|>",
    ]
    with Server(
        write_model("a.gguf", "llama", controls=marks), "-c", 512, "-b", 128, "--temp", 0
    ) as server:

        def infill(**body):
            return server.http.post(
                "/infill", json={"n_predict": 0, "samplers": ["top_k", "top_p", "infill"]} | body
            ).json()

        gap = {"input_prefix": "ab", "prompt": "c", "input_suffix": "<|fim_middle|>"}
        warm = infill(**gap, input_extra=[{"filename": "x.py", "text": "de"}])
        assert warm["prompt"] == (
            "<|repo_name|>myproject\n<|file_sep|>x.py\nde<|file_sep|>filename\n"
            "<s><|fim_prefix|>abc<|fim_suffix|><|fim_middle|><|fim_middle|>"
        )
        assert (warm["content"], warm["tokens_evaluated"]) == ("", 50)
        text = "The Quick Brown Fox Jumps Over Lazy Dogs, And Then Some More."
        forced = {
            "grammar": f'root ::= "{text}"',
            "n_predict": 70,
            "samplers": None,
            "input_suffix": "z" * 999,
        }
        far, near = (
            infill(input_prefix=start + "y" * 999, cache_salt=start, **forced)
            for start in (text, "y")
        )
        assert (
            far["content"] == text
            and far["tokens_evaluated"] < 128 + 30
            and text not in far["prompt"]
        )
        assert far["timings"]["draft_n_accepted"] > 40 > near["timings"]["draft_n_accepted"]


def test_tokens_templates_and_properties(server, post, api_model):
    text = "Hé 你<|im_end|>"
    tokens = post("/tokenize", content=text)["tokens"]
    assert tokens == api_model.tokenize(text) and post("/detokenize", tokens=tokens) == {
        "content": text
    }
    assert len(post("/tokenize", content=text, parse_special=False)["tokens"]) > len(tokens)
    pieces = [
        entry["piece"] for entry in post("/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    assert "limit" in post("/tokenize", content="1 " * 10**6)["error"]["message"]
    parts = [{"type": "text", "text": part} for part in ("12", "34 <|im_end|>")]
    prompt = post("/apply-template", messages=user(parts))["prompt"]
    assert prompt.endswith("user\n12\n34 <|im_end|><|im_end|>\n<|im_start|>assistant\n")
    props = server.http.get("/props").json()
    assert (
        props["chat_template_caps"]["supports_tools"] and "<|im_start|>" in props["chat_template"]
    )
    (card,) = server.http.get("/v1/models").json()["data"]
    assert props["default_generation_settings"]["n_ctx"] == card["meta"]["n_ctx"] == 1024
    assert "/" not in props["model_path"]


def test_a_last_message_of_the_assistant_is_continued(post):
    def content(**fields):
        return post(CHAT, **{"messages": DAYS} | fields)["choices"][0]["message"]["content"]

    assert content().startswith(" Wednesday")
    assert content(continue_final_message=True, add_generation_prompt=False) == content()
    assert content(add_generation_prompt=True) != content()
    for refused in (
        {"messages": [*DAYS, DAYS[1]]},
        {"messages": DAYS[:1], "continue_final_message": True},
        {"messages": DAYS, "json_schema": {}},
    ):
        assert post(CHAT, **refused)["error"]["param"] == "messages"


def test_the_prompts_logprobs(post, model):
    prompt = model.tokenizer.encode(b"Rain falls from clouds, and " * 20).tolist()
    context = Context(model.gguf, Engine(), 256, 1)
    rows = context.decode(prompt, range(len(prompt)), len(prompt))
    expected = [
        logprobs_of(row, token, 0).own for row, token in zip(rows, prompt[1:], strict=False)
    ]
    for max_tokens in (1, 0):  # The second time, a cached prefix must not hide them.
        asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
        (choice,) = post("/v1/completions", **asked)["choices"]
        scores = choice["logprobs"]
        assert "".join(scores["tokens"]) == choice["text"]
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert np.allclose(scores["token_logprobs"][1 : len(prompt)], expected, atol=1e-5)


def test_other_spellings_of_fields(post):
    def answer(**fields):
        return post(CHAT, messages=user("Count to ten."), **fields)

    first = answer(
        logprobs=True, num_predict=1, topK=3, reasoning_effort="medium", reasoning_format="none"
    )
    assert first["usage"]["completion_tokens"] == 1 and "ignored_fields" not in first
    word = first["choices"][0]["logprobs"]["content"][0]["token"]
    (token,) = post("/tokenize", content=word)["tokens"]
    biased = [
        answer(logit_bias=[pair], max_tokens=1)["choices"]
        for pair in ([token, -100], [word, False])
    ]
    assert biased[0] == biased[1] and biased[0][0]["message"]["content"] != word
    assert (
        "by max_tokens"
        in answer(json_schema={"type": "object"}, max_tokens=1)["choices"][0]["invalid"]
    )
