"""`lookup bench` on each kind of prompt. Flags that this script does not know go to it.

Each cell is the speed after the prompt, in times plain decoding's: the median, and the range.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import arguments, ours, print_markdown, spread
from benchmarks.prompts import prompts_of

KINDS = ("rewriting", "maths", "conversation", "reasoning", "summaries", "passages")


def chat_of(prompt: str, kind: str, context: str) -> dict[str, Any]:
    """SmolLM3 reasons unless its system message says not to."""
    system = context if kind == "reasoning" else f"{context} /no_think"
    roles = {"system": system.strip(), "user": prompt}
    return {"messages": [{"role": role, "content": text} for role, text in roles.items() if text]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--limit", type=int, default=12, help="prompts of each kind")
    parser.add_argument("--context", type=Path, help="a text that goes before each prompt")
    parser.add_argument("--context-bytes", type=int, default=16_000)
    options, flags = parser.parse_known_args()
    context = options.context.read_text()[: options.context_bytes] if options.context else ""
    chats = [
        json.dumps(chat_of(prompt, kind, context))
        for kind in options.kinds
        for prompt in prompts_of(options.prompts, kind)[: options.limit]
    ]
    if len(chats) != options.limit * len(options.kinds):
        parser.error(f"--limit: a kind has fewer than {options.limit} prompts")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chats.jsonl")).write_text("\n".join(chats))
        found = ours("bench", "-m", options.model, "-f", path, *flags).json
    starts = range(0, len(chats), options.limit)
    rows = (
        [
            way["name"],
            *(spread(way["speedups"][start:][: options.limit]) for start in starts),
            f"{way['tokens_per_step']:.2f}",
            f"{way['n_identical']} of {len(chats)}",
        ]
        for way in found["results"]
    )
    print_markdown(["times plain", *options.kinds, "tokens a step", "identical"], rows)
    speed, num_looping = found["plain_tokens_per_second"], len(found["looping"])
    print(f"Plain decoding gave {speed:.1f} tokens/s. Answers that loop: {num_looping}.")


if __name__ == "__main__":
    main()
