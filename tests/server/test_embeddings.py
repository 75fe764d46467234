"""Embeddings and reranking, with real models that `-hf` converts."""

import json
import random

import numpy as np
import ollama
import openai
import pytest

from lookup_cli.llama.encoder import Encoder
from lookup_cli.llama.header import Header
from lookup_cli.llama.settings import Engine
from lookup_cli.models.hub import fetch_model
from tests.rig.bodies import with_odd_value
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model

TEXTS = [
    "The cat sat on the mat.",
    "Café prices rose 12% in Zürich, naïvely.",
    "def f(x):\n    return x ** 2",
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is well known for its museums.",
]
QUERY = "How many people live in Berlin?"
# From sentence-transformers: the start of the second text's vector, and each text's score.
VECTOR, SCORES = (
    [0.0642, 0.0271, 0.0268, 0.0366, 0.076, 0.0148],
    [-11.16, -11.18, -11.128, 8.778, -4.32],
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    embedder = fetch_model("sentence-transformers/all-MiniLM-L6-v2:F16")
    reranker = fetch_model("cross-encoder/ms-marco-MiniLM-L6-v2:F16")
    tiny = write_model(folder / "tiny.gguf", "llama")
    (folder / "models.ini").write_text(
        f"[embed]\nmodel = {embedder}\n[rank]\nmodel = {reranker}\n[chat]\nmodel = {tiny}\nspec-type = none\n"
        f"[last]\nmodel = {tiny}\npooling = last\nub = 8\n[all]\nmodel = {tiny}\npooling = none\n"
    )
    with Server("--models-preset", folder / "models.ini", "--models-max", 0, "-t", 1) as up:
        yield up


def embedded(server, texts, model="embed", **fields):
    found = server.client.embeddings.create(model=model, input=texts, **fields)
    assert [it.index for it in found.data] == list(range(len(found.data)))
    return np.array([it.embedding for it in found.data], np.float32)


def test_vectors_are_sentence_transformers_and_the_same_in_any_batch_and_form(server):
    vectors = embedded(server, TEXTS)
    assert vectors.shape == (5, 384) and vectors[1, :6] == pytest.approx(VECTOR, abs=3e-4)
    mixed = embedded(server, ["a " * 400, *TEXTS[::-1]], encoding_format="float")
    assert np.array_equal(mixed[:0:-1], vectors)
    assert np.array_equal(embedded(server, TEXTS[2]), vectors[2:3])
    body = {"model": "embed", "content": TEXTS[0], "add_special": True}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert np.array_equal(embedded(server, tokens), vectors[:1])
    (native,) = server.http.post("/embedding", json={"model": "embed", "content": TEXTS[0]}).json()
    assert np.array_equal(native["embedding"], vectors[:1])
    client = ollama.Client(server.url)
    assert np.array_equal(client.embed("embed", TEXTS, options={"top_k": 1}).embeddings, vectors)
    raw = np.array(client.embeddings("embed", TEXTS[0]).embedding)
    assert np.linalg.norm(raw) > 2 and raw / np.linalg.norm(raw) == pytest.approx(vectors[0])
    short = embedded(server, TEXTS[0], dimensions=9)[0]
    assert short == pytest.approx(vectors[0, :9] / np.linalg.norm(vectors[0, :9]), abs=1e-6)


def test_scores_are_the_cross_encoders(server):
    body = {"model": "rank", "query": QUERY}
    results = server.http.post("/v1/rerank", json=body | {"documents": TEXTS}).json()["results"]
    assert [it["index"] for it in results] == [3, 4, 2, 0, 1]
    assert [it["relevance_score"] for it in results] == pytest.approx(
        sorted(SCORES)[::-1], abs=0.02
    )
    top = server.http.post("/rerank", json=body | {"texts": TEXTS, "top_n": 1, "return_text": True})
    assert top.json() == [{"index": 3, "score": results[0]["relevance_score"], "text": TEXTS[3]}]


def test_a_long_text_is_refused_unless_it_may_be_cut(server):
    for text, count in ("a " * 600, "602"), ("a " * 5_000_000, "at least 512"):
        with pytest.raises(openai.BadRequestError, match=rf"input\[1\]: has {count} tokens"):
            embedded(server, ["a", text])
        cut = ollama.Client(server.url).embed("embed", text).embeddings
        assert np.array_equal(cut, embedded(server, "a " * 510))
    body = {"model": "rank", "query": "a " * 600, "documents": ["b " * 600]}
    assert "query: has" in server.http.post("/v1/rerank", json=body).text
    cut = server.http.post("/v1/rerank", json=body | {"truncate": True})
    assert cut.json()["usage"]["total_tokens"] == 512


def test_a_decoder_embeds_by_its_last_token_in_chunks(server):
    body = {"model": "all", "input": "abcdefabcdefabcdefabc"}
    rows = np.array(server.http.post("/embeddings", json=body).json()[0]["embedding"])
    assert len(rows) > 21
    for _ in range(2):
        last = embedded(server, body["input"], "last")[0]
        assert last == pytest.approx(rows[-1] / np.linalg.norm(rows[-1]), abs=1e-6)
    assert "/embeddings" in server.http.post("/v1/embeddings", json=body).text


def test_a_model_of_the_wrong_kind_says_what_it_is_for(server):
    for path, body, cause in (
        (CHAT, {"model": "embed", "messages": user("a")}, "writes no text"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "--embeddings"),
        ("/v1/embeddings", {"model": "rank", "input": "a"}, "/v1/rerank"),
        ("/v1/rerank", {"model": "embed", "query": "a", "documents": ["a"]}, "embeds"),
        ("/v1/embeddings", {"model": "embed", "input": [99999]}, "input[0]"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "dimensions": 385}, "384"),
    ):
        response = server.http.post(path, json=body)
        assert response.status_code == 400 and cause in response.text


def test_no_odd_value_is_our_fault(server):
    chance = random.Random(0)
    bodies = {
        "/v1/embeddings": {
            "input": ["a", [9]],
            "dimensions": 3,
            "embd_normalize": 0,
            "truncate": True,
        },
        "/embeddings": {"content": "a", "embd_normalize": 1},
        "/api/embed": {"input": ["a"], "options": {"seed": 1}, "keep_alive": "9m"},
        "/api/embeddings": {"prompt": "a"},
        "/rerank": {
            "query": {"text": "a"},
            "documents": ["a", {"text": "b"}],
            "top_n": 1,
            "return_documents": True,
        },
    }
    for path, body in bodies.items():
        named = {"model": "rank" if "rank" in path else "embed"}
        assert server.http.post(path, json=body | named).status_code == 200
        for _ in range(40):
            if isinstance(odd := with_odd_value(body, chance), dict):
                odd |= {"keep_alive": -1} if odd.get("keep_alive") in (0, 0.5) else {}
                response = server.http.post(path, content=json.dumps(odd | named))
                assert response.status_code in (200, 400), (odd, response.text)


def test_no_vector_depends_on_the_threads():
    path = fetch_model("sentence-transformers/all-MiniLM-L6-v2:F16")
    one, three = (Encoder(path, Engine(threads=it), "mean", Header.read(path)) for it in (1, 3))
    for size in 2, 9, 63, 64, 130, 512:
        tokens = np.random.default_rng(size).integers(30000, size=size, dtype=np.int32)
        assert np.array_equal(one.run(tokens, 1), three.run(tokens, 1))
