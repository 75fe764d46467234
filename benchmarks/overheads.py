"""What lookup itself costs: its start, its loop beside llama-cpp-python's, and `auto`'s indexes."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import arguments, print_markdown

from cache_formats.dynamic import add_to_dynamic
from cache_formats.learned import MAX_HISTORY_TOKENS, History, Learned, Run
from cache_formats.support.jit import clock
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.binding_peer import BindingPeer
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.draft_files import DraftFiles, open_knowledge
from lookup_cli.spec.settings import Speculation, make_drafter
from lookup_cli.spec.sources import Knowledge

HELP = (sys.executable, "-m", "lookup_cli", "--help")


def seconds(call: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        started = clock()
        call()
        times.append(clock() - started)
    return f"{statistics.median(times):.3f} s"


def plain_beside_the_binding(model: LoadedModel) -> str:
    peer = BindingPeer(model.gguf.path, model.engine, model.context_size(), prompt_lookup=False)
    prompt, ratios = model.tokenizer.encode_whole(b"The history of the bicycle begins"), []
    for _ in range(5):
        session = Session(model, Speculation(spec_type="none"), DraftFiles())
        mine = session.generate(
            Request(prompt=prompt, max_tokens=100, sampling=Sampling(temperature=0))
        ).finish()
        theirs = peer.generate(prompt, 100, Sampling(temperature=0).values)
        ratios.append(mine.tokens_per_second * theirs.decode_seconds / len(theirs.tokens))
    return f"{statistics.median(ratios):.2f}×"


def start_with_common_text(model: LoadedModel) -> None:
    tokenizer = Tokenizer(model.gguf)  # A new one, whose common text is not known yet.
    make_drafter(Speculation(), open_knowledge(DraftFiles(), tokenizer))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path, help="a megabyte of text")
    options = parser.parse_args()
    model = LoadedModel(options.model, Engine())
    (tokens,) = open_knowledge(DraftFiles(references=(options.text,)), model.tokenizer).references
    with tempfile.TemporaryDirectory() as folder:
        dynamic, reference = Path(folder, "full.lkc"), Path(folder, "reference.txt")
        runs = [
            Run(run[:200], run[200:])
            for run in np.resize(tokens, MAX_HISTORY_TOKENS).reshape(-1, 512)
        ]
        add_to_dynamic(dynamic, Learned(History.of(runs)), model.tokenizer.vocabulary)
        reference.write_text(model.tokenizer.decode(tokens[:100_000]))
        rows = [
            (
                "`lookup --help`",
                seconds(lambda: subprocess.check_output(HELP)),
                "0.3 s",
            ),
            (
                "plain decoding's speed, beside llama-cpp-python's",
                plain_beside_the_binding(model),
                "0.9×",
            ),
            (
                "what the common text adds to `auto`'s start",
                seconds(lambda: start_with_common_text(model)),
                "0.2 s",
            ),
            (
                "starting `auto` with a full dynamic `.lkc`",
                seconds(lambda: Session(model, Speculation(), DraftFiles(dynamic=dynamic))),
                "0.3 s",
            ),
            (
                "starting it with a reference of 100,000 tokens",
                seconds(lambda: Session(model, Speculation(), DraftFiles(references=(reference,)))),
                "0.3 s",
            ),
            (
                "indexing a context of 100,000 tokens",
                seconds(lambda: make_drafter(Speculation(), Knowledge()).sync(tokens[:100_000])),
                "0.3 s",
            ),
        ]
    print_markdown(["", "measured", "target"], rows)


if __name__ == "__main__":
    main()
