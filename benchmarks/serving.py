"""`lookup serve` beside llama-server, then with a prediction, and beside the Python API."""

import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from clients import OURS, Running, Streamed, chat, running, stream
from harness import arguments, print_machine, print_markdown, spread
from live import KINDS, prompt_sets

from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

NUM_CLIENTS = 4
PEER_TYPES = ("none", "ngram-mod", "ngram-simple")
EDIT_TOKENS = 256


def mix(sets: dict[str, list[str]], number: int) -> list[str]:
    """A prompt of each of Spec-Bench's kinds, and two to rewrite."""
    return [*(sets[kind][number] for kind in KINDS), *sets["rewrite"][2 * number :][:2]]


def in_turns(
    servers: dict[str, Running], sets: dict[str, list[str]], tokens: int
) -> list[list[str]]:
    """No server sees a prompt twice. With one client they take turns, prompt by prompt."""
    alone: dict[str, list[Streamed]] = {name: [] for name in servers}
    for server in servers.values():
        stream(server.http, chat("Hello", max_tokens=8))
    for number, text in enumerate(mix(sets, 0)):
        for name in list(servers)[:: -1 if number % 2 else 1]:
            alone[name].append(stream(servers[name].http, chat(text, max_tokens=tokens)))

    def row(name: str) -> list[str]:
        answers, started = alone[name], time.perf_counter()
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            bodies = (chat(text, max_tokens=tokens) for text in mix(sets, 1))
            together = list(pool.map(partial(stream, servers[name].http), bodies))
        elapsed, total = time.perf_counter() - started, sum(a.num_tokens for a in answers)
        figures = (
            total / sum(answer.seconds for answer in answers),
            total / sum(answer.seconds - answer.first_seconds for answer in answers),
            statistics.mean(answer.first_seconds for answer in answers),
            sum(answer.num_tokens for answer in together) / elapsed,
            statistics.mean(answer.first_seconds for answer in together),
        )
        return [name, *(f"{figure:.1f}" for figure in figures)]

    return [row(name) for name in servers]


def beside_the_peer(
    peer: Path, flags: tuple[object, ...], sets: dict[str, list[str]], tokens: int
) -> None:
    """Each setting meets a fresh server of ours, since all at once would fill the memory."""
    rows = []
    for kind in PEER_TYPES:
        # Its store of old prompts grows to 8 GB, and none of these comes again.
        theirs = running(peer, *flags, "--spec-type", kind, "--cache-ram", 0)
        with running(*OURS, *flags) as ours, theirs as other:
            servers = {f"llama-server, `{kind}`": other, "`lookup serve` beside it": ours}
            rows += in_turns(servers, sets, tokens)
    one = ["one client, tokens/s", "after the first token", "first token, s"]
    print_markdown(["", *one, "four clients, tokens/s", "first token, s"], rows)


def edit_of(prompt: str) -> tuple[dict[str, object], str]:
    """A request to rename one name of a program, and the program."""
    program = prompt[prompt.index("<code>") :].removeprefix("<code>").removesuffix("</code>")
    name = re.findall(r"\b[a-z]\w*(?= ?= ?\w)", program)[0]
    edit = f"Rename {name} to {name}_value, and reply with the whole program.\n\n{program}"
    return chat(edit, max_tokens=EDIT_TOKENS), program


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
        ratios, shares, same = zip(*edits, strict=True)
        rows.append([name, spread(ratios), spread(shares, 0), f"{sum(same)} of {len(same)}"])
    print_markdown(["prediction", "an edit, times plain", "% of it predicted", "identical"], rows)


def beside_the_api(plain: Running, model: Path, prompts: list[str], tokens: int) -> None:
    session, ratios = Model(model).session(Speculation(spec_type="none")), []
    session.generate("Hello", max_tokens=8).result()

    def by_api(text: str) -> float:
        started, greedy = time.perf_counter(), Sampling(temperature=0)
        list(session.generate(chat(text)["messages"], max_tokens=tokens, sampling=greedy))
        return time.perf_counter() - started

    def by_http(text: str) -> float:
        return stream(plain.http, chat(text, max_tokens=tokens)).seconds

    for number, text in enumerate(prompts):
        seconds = {way: way(text) for way in (by_api, by_http)[:: -1 if number % 2 else 1]}
        ratios.append(seconds[by_http] / seconds[by_api])
    print_markdown(["streaming over HTTP, times the API's time"], [[spread(ratios, 3)]])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument(
        "--peer", type=Path, help="llama-server. Without it, that part is left out."
    )
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    print_machine()
    sets = prompt_sets(options.prompts)
    flags = ("-m", options.model, "-c", 8192, "-np", NUM_CLIENTS)
    if options.peer:
        beside_the_peer(options.peer, flags, sets, options.tokens)
    with running(*OURS, *flags, "--spec-type", "none") as plain:
        with_a_prediction(flags, plain, sets["rewrite"][4:8])
        beside_the_api(plain, options.model, prompt_sets(options.prompts, 40)["qa"], 24)


if __name__ == "__main__":
    main()
