"""`lookup serve` beside llama-server with four clients, with a prediction, and beside the API."""

import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.clients import OURS, Running, chat, running, stream
from benchmarks.harness import alternate, arguments, peer_path, print_markdown, ratios, spread
from benchmarks.prompts import program_in, prompts_of
from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

Body = dict[str, Any]
KINDS = ("conversation", "maths", "questions", "rewriting")


def under_load(server: Running, bodies: list[Body]) -> tuple[float, float]:
    """Send them at once. Return the tokens a second, and the mean seconds to a first token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(partial(stream, server.http), bodies))
    speed = sum(answer.num_tokens for answer in answers) / (time.perf_counter() - started)
    return speed, statistics.mean(answer.first_seconds for answer in answers)


def beside_the_peer(flags: tuple[object, ...], mixes: list[list[Body]]) -> None:
    """Each client sends one request of a mix. No prompt comes twice."""
    # The peer's store of old prompts would grow to 8 GB.
    peer = (peer_path("llama-server"), *flags, "--cache-ram", 0)
    with running(*peer) as theirs, running(*OURS, *flags) as ours:
        alternate((theirs, ours), [[chat("Hello", max_tokens=8)]], under_load)
        found = alternate((theirs, ours), mixes, under_load).values()
    speeds, waits = zip(*(zip(*side, strict=True) for side in found), strict=True)
    rows = (
        [name, spread(speed, 1), ratios(speed, speeds[0]), spread(wait, 1)]
        for name, speed, wait in zip(("llama-server", "ours"), speeds, waits, strict=True)
    )
    print_markdown(["four clients", "tokens/s", "times as fast", "first token, s"], rows)


def edit_of(prompt: str) -> tuple[dict[str, object], str]:
    """A request to rename one name of a program, and the program."""
    program = program_in(prompt)
    name = re.findall(r"\b[a-z]\w*(?= ?= ?\w)", program)[0]
    edit = f"Rename {name} to {name}_value, and reply with the whole program.\n\n{program}"
    return chat(edit, max_tokens=128), program


def with_flaws(answer: str) -> str:
    lines = enumerate(answer.splitlines(keepends=True), 1)
    return "".join(line if number % 10 else "        pass\n" for number, line in lines)


def with_a_prediction(flags: tuple[object, ...], plain: Running, prompts: list[str]) -> None:
    """A small model strays from the program, which is then a poor prediction. So both kinds run."""
    found: dict[str, list[tuple[float, float, bool]]] = defaultdict(list)
    with running(*OURS, *flags) as one, running(*OURS, *flags) as other:  # Each learns its answers.
        for body, program in map(edit_of, prompts):
            slow = stream(plain.http, body)
            for name, ours, content in (
                ("the answer, with every tenth line wrong", one, with_flaws(slow.text)),
                ("the program as it was", other, program),
            ):
                prediction = {"type": "content", "content": content}
                fast = stream(ours.http, body | {"prediction": prediction})
                ratio = (slow.seconds - slow.first_seconds) / (fast.seconds - fast.first_seconds)
                accepted = fast.usage["completion_tokens_details"]["accepted_prediction_tokens"]
                share = 100 * accepted / fast.num_tokens
                found[name].append((ratio, share, fast.text == slow.text))
    rows = []
    for name, edits in found.items():
        gains, shares, same = zip(*edits, strict=True)
        rows.append([name, spread(gains), spread(shares, 0), f"{sum(same)} of {len(same)}"])
    print_markdown(["prediction", "an edit, times plain", "% of it predicted", "identical"], rows)


def beside_the_api(plain: Running, model: Path, prompts: list[str], tokens: int) -> None:
    session = Model(model).session(Speculation(spec_type="none"))
    session.generate("Hello", max_tokens=8).result()

    def by_api(text: str) -> float:
        started, greedy = time.perf_counter(), Sampling(temperature=0)
        list(session.generate(chat(text)["messages"], max_tokens=tokens, sampling=greedy))
        return time.perf_counter() - started

    def by_http(text: str) -> float:
        """With a salt the server reuses any prefix, as the API does."""
        return stream(plain.http, chat(text, max_tokens=tokens, cache_salt="a")).seconds

    found = alternate((by_http, by_api), prompts, lambda way, text: way(text))
    print(f"Streaming over HTTP took {ratios(*found.values(), 3)} times as long as the API.")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--rounds", type=int, default=3, help="with four clients")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    sets = {kind: prompts_of(options.prompts, kind) for kind in KINDS}
    mixes = [
        [chat(texts[number], max_tokens=options.tokens) for texts in sets.values()]
        for number in range(options.rounds)
    ]
    flags = ("-m", options.model, "-c", 4096, "-np", len(KINDS))
    beside_the_peer(flags, mixes)
    with running(*OURS, *flags, "--spec-type", "none") as plain:
        with_a_prediction(flags, plain, sets["rewriting"][4:7])
        beside_the_api(plain, options.model, sets["questions"][:12], 16)


if __name__ == "__main__":
    main()
