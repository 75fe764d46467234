"""Time per drafted token, beside llama-lookup-stats in the same run."""

import tempfile
from pathlib import Path

from harness import (
    arguments,
    median,
    our_replay,
    ours,
    peer,
    peer_replay,
    print_machine,
    print_markdown,
)

REPEATS = 3


def step_from_python(tokens: Path, static: Path | None) -> float:
    """Return the microseconds that a step's two calls take in the loop that `generate` runs."""
    import numpy as np

    from lookup_cli.spec.costs.curve import linear_cost
    from lookup_cli.spec.draft_files import DraftFiles, open_knowledge
    from lookup_cli.spec.replay import Recording, replay, replay_limits
    from lookup_cli.spec.settings import Speculation, make_drafter

    ids = np.load(tokens)
    requests = [Recording(ids[:0], ids[start : start + 4096]) for start in range(0, len(ids), 4096)]
    speculation = Speculation(spec_type="ngram-cache", draft_n_max=8)
    drafter = make_drafter(speculation, open_knowledge(DraftFiles(static), None))
    figures = replay(drafter, requests, replay_limits(linear_cost(0.25)), compiled=False)
    return 1e6 * figures.draft_seconds / figures.num_steps


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("wikitext", type=Path, help="has wiki.{test,valid,train.head}.raw")
    options = parser.parse_args()
    model, text = options.model, options.wikitext / "wiki.test.raw"
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        corpus, cache, tokens = (Path(folder, name) for name in ("corpus", "cache", "test.npy"))
        parts = (options.wikitext / f"wiki.{name}.raw" for name in ("valid", "train.head"))
        corpus.write_bytes(b"".join(part.read_bytes() for part in parts))
        peer("llama-lookup-create", "-m", model, "-f", corpus, "--no-escape", "-lcs", cache)
        ours("tokenize", "-m", model, "-f", text, "-o", tokens)
        rows = []
        for name, static, target in (("none", None, 60), ("2 MB of WikiText", cache, 100)):
            flags = ("-lcs", static) if static else ()
            pairs = [
                (peer_replay(model, text, *flags), our_replay(model, text, *flags))
                for _ in range(REPEATS)
            ]
            theirs, mine = (
                median(side, "t_draft_us_per_token") for side in zip(*pairs, strict=True)
            )
            counts = [f"{side['n_drafted']:,} / {side['n_accept']:,}" for side in pairs[0]]
            step = step_from_python(tokens, static)
            rows.append(
                [
                    name,
                    f"{theirs:.1f}",
                    f"{mine:.3f}",
                    f"{theirs / mine:.0f}× ({target}×)",
                    *counts,
                    f"{step:.1f}",
                ]
            )
    header = ["static cache", "llama.cpp, µs", "ours, µs", "faster (target beside build 9222)"]
    counts = ["llama.cpp drafted / accepted", "ours drafted / accepted"]
    print_markdown([*header, *counts, "a step from Python, µs"], rows)


if __name__ == "__main__":
    main()
