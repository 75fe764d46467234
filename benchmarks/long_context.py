"""`auto` beside plain decoding at the end of a long context: editing, rewriting, and prose.

The context is prefilled once. Each answer is greedy, and has no history.
"""

import json
from pathlib import Path

from harness import ROOT, SMALL_MODEL, arguments, model_path, print_machine, print_markdown, spread

from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.settings import PLAIN, Speculation

EDITS = [
    ("lookup_cli/base/threads.py", "function", "task"),
    ("lookup_cli/base/limits.py", "_deadline", "_end_time"),
    ("lookup_cli/kv/entries.py", "span", "stretch"),
]


def tasks(folder: Path, count: int) -> dict[str, list[str]]:
    def records(name: str) -> list[dict]:
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    writing = [r["turns"][0] for r in records("spec_bench.jsonl") if r["category"] == "writing"]
    edits = [
        f"In this file, rename {old} to {new}. Reply with the whole file.\n\n"
        + (ROOT / name).read_text()
        for name, old, new in EDITS
    ]
    rewrites = [record["prompt"] for record in records("rewrite.jsonl")]
    return {"edit": edits[:count], "rewrite": rewrites[:count], "prose": writing[:count]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("text", type=Path, help="the context")
    parser.add_argument("--draft-model", type=model_path, default=SMALL_MODEL)
    parser.add_argument("--depth", type=int, default=12_000)
    parser.add_argument("--limit", type=int, default=4, help="prompts of each kind")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--sets", nargs="+", default=["edit", "rewrite", "prose"])
    parser.add_argument("--prompt-cache", help="a folder, so that a later run need not prefill")
    options = parser.parse_args()
    print_machine()
    model = LoadedModel(
        options.model, Engine(ctx_size=options.depth + 2048, prompt_cache=options.prompt_cache)
    )
    tokens = model.tokenizer.encode_inside(options.text.read_bytes()[: 8 * options.depth])
    context = {
        "role": "system",
        "content": model.tokenizer.decode(tokens[: options.depth].tolist()),
    }
    ways = Speculation(), PLAIN, Speculation(draft_model=str(options.draft_model))
    for way in ways:
        Session(model, way, DraftFiles()).warm_up()
    rows = []
    for kind in options.sets:
        trials = []
        for number, text in enumerate(tasks(options.prompts, options.limit)[kind]):
            request = Request(
                prompt=[context, {"role": "user", "content": text}],
                max_tokens=options.tokens,
                sampling=Sampling(temperature=0),
                reasoning="off" if model.forms.can_reason else "auto",
            )
            answers = {
                choice: Session(model, choice, DraftFiles()).generate(request).finish()
                for choice in ways[:: -1 if number % 2 else 1]
            }
            trials.append([answers[way] for way in ways])
        rows.append(
            [
                kind,
                spread([plain.tokens_per_second for _, plain, _ in trials], 1),
                *(
                    spread([t[n].tokens_per_second / t[1].tokens_per_second for t in trials])
                    for n in (0, 2)
                ),
                spread([len(auto.tokens) / auto.figures.num_steps for auto, *_ in trials]),
                f"{sum(a.tokens == b.tokens == c.tokens for a, b, c in trials)} of {len(trials)}",
            ]
        )
    header = [
        f"after {options.depth:,} tokens",
        "plain, tokens/s",
        "`auto`, times plain",
        "with `-md`",
    ]
    print_markdown([*header, "tokens a step", "identical"], rows)


if __name__ == "__main__":
    main()
