"""Code edits by wall time: `auto` beside our plain decoding and llama.cpp's, in turns."""

from pathlib import Path

from harness import arguments, print_machine, print_markdown, spread
from live import prompt_sets

from lookup_cli.engine.answer import Answer
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs.bench import loops
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.settings import PLAIN, Speculation


def speed(answers: list[Answer]) -> float:
    seconds = sum(len(answer.tokens) / answer.tokens_per_second for answer in answers)
    return sum(len(answer.tokens) for answer in answers) / seconds


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--limit", type=int, default=8, help="prompts")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temp", type=float, default=0)
    options = parser.parse_args()
    print_machine()
    ours, theirs = (LoadedModel(options.model, Engine(kernels=name)) for name in ("own", "llama"))
    sides = {"`auto`": (ours, Speculation()), "plain": (ours, PLAIN), "llama.cpp": (theirs, PLAIN)}
    for side in sides.values():
        Session(*side, DraftFiles()).warm_up()
    found: dict[str, list[Answer]] = {name: [] for name in sides}
    for number, text in enumerate(prompt_sets(options.prompts)["rewrite"][: options.limit]):
        prompt = ours.template.encode([{"role": "user", "content": text}])
        sampling = Sampling(temperature=options.temp, seed=number)
        request = Request(prompt=prompt, max_tokens=options.tokens, sampling=sampling)
        for name in list(sides)[:: -1 if number % 2 else 1]:
            found[name].append(Session(*sides[name], DraftFiles()).generate(request).finish())
    rows, peer = [], found["llama.cpp"]
    for name, answers in found.items():
        ratios = [speed([own]) / speed([other]) for own, other in zip(answers, peer, strict=True)]
        rows.append(
            [name, f"{speed(answers):.1f}", f"{speed(answers) / speed(peer):.2f}", spread(ratios)]
        )
    print_markdown(["", "tokens/s", "times llama.cpp's", "by prompt"], rows)
    pairs = list(zip(found["`auto`"], found["plain"], strict=True))
    num_same = sum(drafted.tokens == plain.tokens for drafted, plain in pairs)
    num_looping = sum(loops(plain.tokens) for _, plain in pairs)
    print(f"{num_same} of {len(pairs)} answers equal plain decoding's, and {num_looping} loop.")
    print(f"Packing: {ours.gguf.backend.packing}.")


if __name__ == "__main__":
    main()
