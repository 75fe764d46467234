"""Whole batches by wall time, prompts included, each with no history.

A side is NP:METHOD, where the method "md" is `auto` with the draft model. Each side is set beside
the first, beside plain decoding at its own NP, or beside itself in another checkout.
"""

import itertools
import statistics
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    ROOT,
    SMALL_MODEL,
    Worker,
    alternate,
    arguments,
    model_path,
    print_markdown,
    ratios,
)
from benchmarks.prompts import extraction, prompts_of

# It uses only the public API, so that any release can run it.
WORKER = """
import json, sys, time
from lookup_cli.api import Engine, Model, Sampling, Speculation
# With chosen threads, a side does not take the other's last turn for a busy machine.
model = Model(sys.argv[1], engine=Engine(threads=Engine().num_threads))
for line in sys.stdin:
    way, parallel, records, tokens, temperature = json.loads(line)
    session, started = model.session(Speculation(**way)), time.perf_counter()
    sampling = Sampling(temperature=temperature, seed=1)
    results = session.generate_many(
        records, parallel=parallel, max_tokens=tokens, sampling=sampling, reasoning="off"
    )
    answers = [result["tokens"] for result in results]
    print(json.dumps([time.perf_counter() - started, answers]), flush=True)
"""


def requests_of(folder: Path, kind: str) -> Any:
    if kind == "extraction":
        return map(extraction, itertools.count())
    texts = itertools.cycle(prompts_of(folder, kind))
    return ({"messages": [{"role": "user", "content": text}]} for text in texts)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--sides", nargs="+", default=["1:none", "4:none", "4:auto", "8:auto"])
    parser.add_argument("--against", type=Path, help="a checkout, as from `git worktree add`")
    parser.add_argument("--beside-plain", action="store_true", help="give NP:none as a side too")
    parser.add_argument("--draft-model", type=model_path, default=SMALL_MODEL)
    parser.add_argument("--kind", default="conversation", help="of prompt, or extraction")
    parser.add_argument("--batch", type=int, default=8, help="prompts in a turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--temp", type=float, default=0)
    options = parser.parse_args()
    checkouts = [ROOT, options.against] if options.against else [ROOT]
    workers = [Worker(checkout, "-c", WORKER, options.model) for checkout in checkouts]
    sides = list(itertools.product(options.sides, workers))

    def answer(side: tuple[str, Worker], records: list[Any], tokens: int = options.tokens) -> Any:
        parallel, method = side[0].split(":")
        way = {"draft_model": str(options.draft_model)} if method == "md" else {"spec_type": method}
        uncached = [record | {"cache_prompt": False} for record in records]
        return side[1].ask(way, int(parallel), uncached, tokens, options.temp)

    requests = requests_of(options.prompts, options.kind)
    for side in sides:  # The first answer loads what the side needs.
        answer(side, [next(requests)], 8)
    batches = (list(itertools.islice(requests, options.batch)) for _ in range(options.rounds))
    found, rows = alternate(sides, batches, answer), []
    for name in options.sides:
        other = f"{name.split(':')[0]}:none" if options.beside_plain else options.sides[0]
        base = found[name, workers[1]] if options.against else found[other, workers[0]]
        seconds, answers = zip(*found[name, workers[0]], strict=True)
        base_seconds, base_answers = zip(*base, strict=True)
        answers, base_answers = (list(itertools.chain(*each)) for each in (answers, base_answers))
        mean = statistics.geometric_mean(base_seconds) / statistics.geometric_mean(seconds)
        speed = sum(map(len, answers)) / sum(seconds)
        same = f"{sum(map(list.__eq__, answers, base_answers))} of {len(answers)}"
        rows.append([name, f"{speed:.1f}", ratios(base_seconds, seconds), f"{mean:.3f}", same])
    print_markdown(["side", "tokens/s", "times as fast", "geometric mean", "identical"], rows)
    for worker in workers:
        worker.close()


if __name__ == "__main__":
    main()
