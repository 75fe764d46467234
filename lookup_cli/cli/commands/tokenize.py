from pathlib import Path
from typing import Annotated

from typer import Option

from lookup_cli.cli.options.common import CorpusOptions, Force, ModelOptions, OutputOptions, Threads
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json, printable
from lookup_cli.llama.settings import threads_or_cores


def tokenize(
    *,
    path: Annotated[Path, Option("-o", "--output", metavar="FILE", help="A .npy or .tokens file.")],
    force: Force = False,
    threads: Threads = None,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
) -> None:
    """Turn text into a token file, which `create` and `stats` read without a model.

    \b
    Example:
      lookup tokenize -hf HuggingFaceTB/SmolLM2-360M-Instruct -f data/replay.txt -o replay.npy
    """
    from lookup_cli.jobs.create import check_token_output, tokenize_corpus

    corpus = source.corpus()
    check_token_output(path, corpus, model.model, force=force)
    model_path = model.find()
    with showing_progress() as progress:
        num_tokens = tokenize_corpus(corpus, path, model_path, threads_or_cores(threads), progress)
    if output.as_json:
        print_json({"n_tokens": num_tokens, "bytes": path.stat().st_size})
    else:
        print(f"{printable(str(path))}: {num_tokens:,} tokens")
