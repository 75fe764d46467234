from pathlib import Path

from lookup_cli.base.settings import setting
from lookup_cli.cli.options.common import CorpusOptions, ModelOptions, OutputOptions, Threads
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json, printable
from lookup_cli.llama.settings import threads_or_cores


def tokenize(
    *,
    path: Path = setting("-o --output", "A .npy or .tokens file.", ...),
    counting: Threads,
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
    check_token_output(path, corpus, model.model, force=output.force)
    model_path, threads = model.find(), threads_or_cores(counting.threads)
    with showing_progress() as progress:
        num_tokens = tokenize_corpus(corpus, path, model_path, threads, progress)
    if output.as_json:
        print_json({"n_tokens": num_tokens, "bytes": path.stat().st_size})
    else:
        print(f"{printable(str(path))}: {num_tokens:,} tokens")
