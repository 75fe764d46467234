"""This checkout's speed beside another's, such as the last release's, in runs that alternate.

Each side is a process that keeps its model loaded, and they take turns on every job.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness import ROOT, arguments, print_machine, print_markdown, spread

# It uses only the public API, so that any release can run it.
WORKER = """
import json, sys, time
from lookup_cli.api import Engine, Model, Sampling, Speculation
# With chosen threads, a side does not take the other's last turn for a busy machine.
model = Model(sys.argv[1], engine=Engine(threads=Engine().num_threads))
greedy = Sampling(temperature=0)
model.session().generate("Warm up", max_tokens=8).result()
for line in sys.stdin:
    spec_type, chats, tokens = json.loads(line)
    session, started = model.session(Speculation(spec_type=spec_type)), time.perf_counter()
    settings = {"max_tokens": tokens, "sampling": greedy}
    if len(chats) == 1:
        answers = [[chunk.token for chunk in session.generate(chats[0], **settings)]]
    else:
        answers = [result["tokens"] for result in session.generate_many(chats, **settings)]
    print(json.dumps([time.perf_counter() - started, answers]), flush=True)
"""


def worker(checkout: Path, model: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", WORKER, str(model.resolve())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return subprocess.Popen(command, cwd=checkout, env=env, **pipes)


def ask(side: subprocess.Popen[str], job: object) -> tuple[float, list[list[int]]]:
    print(json.dumps(job), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("other", type=Path, help="the other checkout, as from `git worktree add`")
    parser.add_argument("prompts", type=Path, help="spec_bench.jsonl")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    print_machine()
    questions = (json.loads(line)["turns"][0] for line in options.prompts.read_text().splitlines())
    chats = itertools.cycle([{"role": "user", "content": q}] for q in questions if len(q) < 400)
    sides, rows = [], []
    for checkout in (ROOT, options.other):
        sides.append(worker(checkout, options.model))
        ask(sides[-1], ["none", ["Ready?"], 1])
    for parallel, spec_type in ((1, "none"), (1, "auto"), (8, "none"), (8, "auto")):
        ratios, num_same = [], 0
        for number in range(options.rounds * (6 if parallel == 1 else 1)):
            job = [spec_type, [next(chats) for _ in range(parallel)], options.tokens]
            results = {side: ask(side, job) for side in sides[:: -1 if number % 2 else 1]}
            (ours, our_tokens), (theirs, their_tokens) = (results[side] for side in sides)
            ratios.append(theirs / ours)
            num_same += our_tokens == their_tokens
        mean, same = statistics.geometric_mean(ratios), f"{num_same} of {len(ratios)}"
        rows.append([parallel, spec_type, spread(ratios, 3), f"{mean:.3f}", same])
    header = ["`-np`", "drafting", "speed, times the other's", "geometric mean", "identical"]
    print_markdown(header, rows)
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    main()
