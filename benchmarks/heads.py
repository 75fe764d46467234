"""A head on conversation prompts: its first guesses, and its worth to `auto`."""

from collections import Counter
from pathlib import Path
from typing import Any

from harness import arguments, print_machine, print_markdown
from live import prompt_sets

from lookup_cli.api import Model
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.jobs.bench import loops
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import Speculation

GREEDY, CHAIN, NUM_PROMPTS = Sampling(temperature=0), 3, 40
COUNTED = ("n_predict", "n_steps", "n_drafted", "n_accept", "t_decode_ms")


def answer(model: Model, way: Speculation, prompt: list[int], tokens: int) -> dict[str, Any]:
    return model.session(way).generate(prompt, max_tokens=tokens, sampling=GREEDY).result()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--head", help="a GGUF. Without it, the model's own MTP layers draft.")
    parser.add_argument("--kind", default="eagle3", choices=["eagle3", "mtp"])
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    print_machine()
    template, model = LoadedModel(options.model, Engine()).template, Model(options.model)
    sets, tokens = prompt_sets(options.prompts, NUM_PROMPTS), options.tokens
    chats = ([{"role": "user", "content": text}] for text in sets["conversation"])
    prompts = [template.encode(chat).tolist() for chat in chats]

    def with_head(length: int) -> Speculation:
        kind = f"draft-{options.kind}"
        return Speculation(spec_type=kind, draft_model=options.head, draft_n_max=length)

    ways = {
        "plain": Speculation(spec_type="none"),
        "the head's first guess": with_head(1),
        f"its chains of {CHAIN}": with_head(CHAIN),
        "`auto`": Speculation(),
        "`auto` with the head": Speculation(draft_model=options.head),
    }
    found, num_straight = {name: Counter[str]() for name in ways}, 0
    for number, prompt in enumerate(prompts):
        if not loops(answer(model, ways["plain"], prompt, tokens)["tokens"]):
            num_straight += 1
            for name in list(ways)[:: -1 if number % 2 else 1]:
                result = answer(model, ways[name], prompt, tokens)
                found[name].update({key: result[key] for key in COUNTED})
    rows = (
        [
            name,
            f"{t['n_accept'] / max(1, t['n_drafted']):.1%}",
            f"{t['n_predict'] / t['n_steps']:.2f}",
            f"{found['plain']['t_decode_ms'] / t['t_decode_ms']:.2f}×",
        ]
        for name, t in found.items()
    )
    print_markdown([f"{num_straight} answers", "accepted", "tokens a step", "by wall time"], rows)


if __name__ == "__main__":
    main()
