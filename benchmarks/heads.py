"""A head on conversation prompts: its first guesses, its worth to `auto`, and the peer's counts."""

from collections import Counter
from pathlib import Path

from clients import running
from harness import arguments, print_machine, print_markdown
from live import prompt_sets

from lookup_cli.api import Engine, Model, Sampling, Speculation
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.jobs.bench import loops

GREEDY, CHAIN, NUM_PROMPTS, EXACT_BATCH = Sampling(temperature=0), 3, 40, 32


def totals(model: Model, way: Speculation, prompts: list[list[int]], tokens: int) -> Counter[str]:
    found = Counter[str]()
    for prompt in prompts:
        result = model.session(way).generate(prompt, max_tokens=tokens, sampling=GREEDY).result()
        keys = ("n_predict", "n_steps", "n_drafted", "n_accept", "t_decode_ms")
        found.update({key: result[key] for key in keys})
    return found


def beside_the_peer(
    peer: Path, path: Path, chain: Speculation, prompts: list[list[int]], tokens: int
) -> None:
    """Both run llama.cpp's kernels, on batches so small that they round as single steps do.

    Its server picks a token before it drafts, so we get that.
    """
    flags = ["-m", path, "-np", 1, "--spec-type", chain.spec_type, "--spec-draft-n-max", CHAIN]
    flags += ["-md", chain.draft_model] if chain.draft_model else []
    theirs, longer = Counter[str](), []
    with running(peer, *flags, "-c", 4096, "-ub", EXACT_BATCH) as (_, http):
        for prompt in prompts:
            body = {"prompt": prompt, "n_predict": tokens + 1, "temperature": 0}
            body |= {"return_tokens": True, "cache_prompt": False}
            answer = http.post("/completion", json=body).raise_for_status().json()
            theirs.update({key: answer["timings"][key] for key in ("draft_n", "draft_n_accepted")})
            longer.append(prompt + answer["tokens"][:1])
    model = Model(path, engine=Engine(kernels="llama", ubatch_size=EXACT_BATCH))
    ours = totals(model, chain, longer, tokens)
    rows = [["llama-server", *theirs.values()], ["ours", ours["n_drafted"], ours["n_accept"]]]
    print_markdown([f"chains of {CHAIN}", "drafted", "accepted"], rows)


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
        plain = model.session(ways["plain"]).generate(prompt, max_tokens=tokens, sampling=GREEDY)
        if not loops(plain.result()["tokens"]):
            num_straight += 1
            for name in list(ways)[:: -1 if number % 2 else 1]:
                found[name].update(totals(model, ways[name], [prompt], tokens))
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
