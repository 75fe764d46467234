"""Tokens a second after the first, through `lookup serve` and llama-server, by kind of work.

Each server has its default settings, and one client. llama-server also runs with its own drafter.
"""

import contextlib
import statistics
from pathlib import Path
from typing import Any

from benchmarks.clients import OURS, Streamed, chat, running, stream
from benchmarks.harness import alternate, arguments, model_path, peer_path, print_markdown, ratios
from benchmarks.prompts import prompts_of

KINDS = ("rewriting", "maths", "conversation")
PEERS = {"llama-server": (), "with `ngram-mod`": ("--spec-type", "ngram-mod")}


def speed(answer: Streamed) -> float:
    return (answer.num_tokens - 1) / (answer.seconds - answer.first_seconds)


def row(found: dict[str, list[Streamed]]) -> list[str]:
    """The ratios are to whichever of the peer's ways was the faster on this kind."""
    speeds = {side: list(map(speed, answers)) for side, answers in found.items()}
    medians = {side: statistics.median(values) for side, values in speeds.items()}
    best = max(PEERS, key=medians.__getitem__)
    waits = ([answer.first_seconds for answer in found[side]] for side in (best, "ours"))
    return [
        *(f"{median:.1f}" for median in medians.values()),
        ratios(speeds["ours"], speeds[best]),
        ratios(*waits),
    ]


def rows_of(model: Path, bodies: dict[str, list[dict[str, Any]]]) -> list[list[str]]:
    commands = {name: (peer_path("llama-server"), *flags) for name, flags in PEERS.items()}
    with contextlib.ExitStack() as stack:
        servers = {
            side: stack.enter_context(running(*command, "-m", model, "-c", 4096))
            for side, command in (commands | {"ours": OURS}).items()
        }

        def ask(side: str, body: dict[str, Any]) -> Streamed:
            return stream(servers[side].http, body)

        alternate(servers, [chat("Hello", max_tokens=16)], ask)
        return [[model.stem, kind, *row(alternate(servers, bodies[kind], ask))] for kind in bodies]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--others", type=model_path, nargs="*", default=[], help="more models")
    parser.add_argument("--limit", type=int, default=5, help="prompts of each kind")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    fields = {"max_tokens": options.tokens, "chat_template_kwargs": {"enable_thinking": False}}
    bodies = {
        kind: [chat(text, **fields) for text in prompts_of(options.prompts, kind)[: options.limit]]
        for kind in KINDS
    }
    print_markdown(
        ["model", "work", *PEERS, "ours", "times as fast", "first token, times sooner"],
        (row for model in (options.model, *options.others) for row in rows_of(model, bodies)),
    )


if __name__ == "__main__":
    main()
