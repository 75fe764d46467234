"""A head on conversation prompts: its first guesses, its worth to `auto`, and the peer's counts."""

from collections import Counter
from pathlib import Path
from typing import Any

from clients import running
from harness import arguments, print_machine, print_markdown
from live import prompt_sets

from lookup_cli.api import Engine, Model, Sampling, Speculation
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.jobs.bench import loops

GREEDY, CHAIN, NUM_PROMPTS, EXACT_BATCH = Sampling(temperature=0), 3, 40, 32
COUNTED = ("n_predict", "n_steps", "n_drafted", "n_accept", "t_decode_ms")


def answer(model: Model, way: Speculation, prompt: list[int], tokens: int) -> dict[str, Any]:
    return model.session(way).generate(prompt, max_tokens=tokens, sampling=GREEDY).result()


def beside_the_peer(
    peer: Path, path: Path, chain: Speculation, prompts: list[list[int]], tokens: int
) -> None:
    """Both run llama.cpp's kernels, on batches so small that most round as single steps do.

    Its server picks a token before it drafts, so we get that. Answers that part are left out.
    """
    flags = ["-m", path, "-np", 1, "--spec-type", chain.spec_type, "--spec-draft-n-max", CHAIN]
    flags += ["-md", chain.draft_model] if chain.draft_model else []
    body = {"n_predict": tokens + 1, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    with running(peer, *flags, "-c", 4096, "-ub", EXACT_BATCH) as (_, http):
        replies = [http.post("/completion", json=body | {"prompt": p}) for p in prompts]
    model, pairs = Model(path, engine=Engine(kernels="llama", ubatch_size=EXACT_BATCH)), []
    for prompt, reply in zip(prompts, replies, strict=True):
        theirs = reply.raise_for_status().json()
        ours = answer(model, chain, prompt + theirs["tokens"][:1], tokens)
        if ours["tokens"] == theirs["tokens"][1:]:
            pairs.append((theirs["timings"], ours))
    rows = [
        [
            "llama-server",
            *(sum(t[key] for t, _ in pairs) for key in ("draft_n", "draft_n_accepted")),
        ],
        ["ours", *(sum(o[key] for _, o in pairs) for key in ("n_drafted", "n_accept"))],
    ]
    print_markdown([f"{len(pairs)} equal answers", "drafted", "accepted"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--head", help="a GGUF. Without it, the model's own MTP layers draft.")
    parser.add_argument("--kind", default="eagle3", choices=["eagle3", "mtp"])
    parser.add_argument("--peer", type=Path, help="llama-server")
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

    if options.peer:
        beside_the_peer(options.peer, options.model, with_head(CHAIN), prompts, tokens)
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
