from dataclasses import asdict
from pathlib import Path

from lookup_cli.base.settings import setting
from lookup_cli.cli.options.common import CorpusOptions, ModelOptions, OutputOptions
from lookup_cli.cli.report.caches import print_written
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json
from lookup_cli.jobs.settings import Budget, Counting


def create(
    *,
    cache: Path = setting("-lcs --lookup-cache-static -o", "The cache to write.", ...),
    counting: Counting,
    budget: Budget,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
) -> None:
    """Count a corpus into a static cache.

    \b
    Example:
      lookup create -hf HuggingFaceTB/SmolLM2-360M-Instruct -f data/corpus.txt -lcs corpus.lkc
    """
    from lookup_cli.jobs.create import create_cache, output_for

    corpus = source.corpus()
    target = output_for(cache, corpus, model.model, force=output.force)
    counting.format_for(cache)
    model_path = model.find()
    with showing_progress() as progress:
        summary, num_tokens = create_cache(corpus, target, model_path, counting, budget, progress)
    if output.as_json:
        print_json({**asdict(summary), "n_tokens": num_tokens, "skipped": corpus.omissions.files})
    else:
        print_written(cache, asdict(summary))
