"""Embedding beside llama-server, and with --oracle our error beside sentence-transformers."""

import contextlib
import json
import sys
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks.clients import OURS, running
from benchmarks.harness import (
    alternate,
    arguments,
    model_path,
    peer_path,
    print_markdown,
    ratios,
    run,
    spread,
)

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ORACLE = """
import json, sys, sentence_transformers as st
embedder, reranker, (texts, pairs) = *sys.argv[1:3], json.loads(sys.argv[3])
(model := st.SentenceTransformer(embedder)).max_seq_length = 512
print(json.dumps([model.encode(texts).tolist(), st.CrossEncoder(reranker).predict(pairs).tolist()]))
"""
NUM_CHECKED, NUM_RANKED = 100, 10


def embedded(http: httpx.Client, texts: list[str], **fields: object) -> np.ndarray:
    data = http.post("/v1/embeddings", json={"input": texts, **fields}).raise_for_status().json()
    return np.array([entry["embedding"] for entry in data["data"]])


def speed(model: Path, passages: list[str], batch: int, rounds: int) -> None:
    theirs = peer_path("llama-server"), "--embeddings"
    with contextlib.ExitStack() as stack:
        commands = {"llama-server": theirs, "ours": OURS}
        sides = {it: stack.enter_context(running(*commands[it], "-m", model)) for it in commands}

        def seconds(side: str, _: int) -> float:
            started = time.perf_counter()
            for at in range(0, len(passages), batch):
                embedded(sides[side].http, passages[at : at + batch])
            return time.perf_counter() - started

        found = alternate(sides, range(rounds), seconds)
    rows = [[it, spread(found[it]), ratios(found[it], found["llama-server"])] for it in found]
    print_markdown([f"{len(passages):,} passages", "seconds", "times as long"], rows)


def error(oracle: Path, passages: list[str]) -> None:
    """Each query is a few words from one of ten passages, which it ranks."""
    texts = passages[:NUM_CHECKED]
    groups = [texts[at : at + NUM_RANKED] for at in range(0, len(texts), NUM_RANKED)]
    queries = [" ".join(group[0].split()[3:11]) for group in groups]
    pairs = [(query, text) for query, group in zip(queries, groups, strict=True) for text in group]
    printed = run(oracle, "-c", ORACLE, EMBEDDER, RERANKER, json.dumps([texts, pairs])).stdout
    vectors, scores = map(np.array, json.loads(printed))
    scores, rows = scores.reshape(len(groups), -1), []
    for kind in ("F16", "Q8_0"):
        embedder, reranker = (model_path(f"{name}:{kind}") for name in (EMBEDDER, RERANKER))
        with running(*OURS, "-m", embedder, "-m", reranker) as (_, http):
            cosines = (embedded(http, texts, model=embedder.stem) * vectors).sum(1)
            ours = np.zeros_like(scores)
            for row, query, group in zip(ours, queries, groups, strict=True):
                body = {"model": reranker.stem, "query": query, "documents": group}
                for result in http.post("/v1/rerank", json=body).json()["results"]:
                    row[result["index"]] = result["relevance_score"]
        same = sum(map(np.array_equal, ours.argsort(), scores.argsort()))
        off = np.abs(ours - scores).max()
        rows.append([kind, f"{cosines.min():.6f}", f"{same} of {len(groups)}", f"{off:.3f}"])
    print_markdown(["weights", "least cosine", "orders the same", "largest error of a score"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model=f"{EMBEDDER}:Q8_0")
    parser.add_argument("text", type=Path, help="has a passage on each line")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=100, help="passages in a request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--oracle", type=Path, help="a Python that has sentence-transformers")
    options = parser.parse_args()
    lines = map(str.strip, options.text.read_text().splitlines())
    passages = [line for line in lines if 100 < len(line) < 1000][: options.passages]
    if len(passages) < options.passages:
        sys.exit(f"{options.text}: has only {len(passages)} lines of 100 to 1,000 characters")
    speed(options.model, passages, options.batch, options.rounds)
    if options.oracle:
        error(options.oracle, passages)


if __name__ == "__main__":
    main()
