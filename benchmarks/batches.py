"""32 chat prompts as one batch, by how many run at once, beside plain decoding one by one."""

import json
import time
from pathlib import Path

from harness import arguments, print_machine, print_markdown
from live import KINDS

from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

NUM_PROMPTS, NUM_ROUNDS = 32, 2
SIDES = [(1, "none"), (4, "none"), (4, "auto"), (8, "none"), (8, "auto")]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="spec_bench.jsonl")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    print_machine()
    records = map(json.loads, options.prompts.read_text().splitlines())
    chats = [{"turns": record["turns"]} for record in records if record["category"] not in KINDS]
    chats = chats[:: len(chats) // NUM_PROMPTS][:NUM_PROMPTS]
    model, greedy = Model(options.model), Sampling(temperature=0)
    model.session().generate("Warm up", max_tokens=8).result()
    sessions = {side: model.session(Speculation(spec_type=side[1])) for side in SIDES}
    seconds, answers = dict.fromkeys(SIDES, 0.0), {side: [] for side in SIDES}
    # The machine drifts, so the sides take turns on each half of the prompts.
    for turn in range(NUM_ROUNDS):
        for side in SIDES[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            results = sessions[side].generate_many(
                chats[turn::NUM_ROUNDS],
                parallel=side[0],
                max_tokens=options.tokens,
                sampling=greedy,
            )
            answers[side] += [result["tokens"] for result in results]
            seconds[side] += time.perf_counter() - started
    rows = [
        [
            *side,
            f"{seconds[side]:.1f}",
            f"{seconds[SIDES[0]] / seconds[side]:.2f}×",
            f"{sum(map(list.__eq__, answers[side], answers[SIDES[0]]))} of {NUM_PROMPTS}",
        ]
        for side in SIDES
    ]
    print_markdown(["`-np`", "drafting", "seconds", "sooner", "identical"], rows)


if __name__ == "__main__":
    main()
