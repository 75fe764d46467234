from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from lookup_cli.cli.options.common import (
    BudgetOptions,
    CorpusOptions,
    Force,
    ModelOptions,
    OutputFormat,
    OutputOptions,
    Threads,
)
from lookup_cli.cli.report.caches import print_written
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json


def create(
    *,
    cache: Annotated[
        Path,
        Option("-lcs", "--lookup-cache-static", "-o", metavar="FILE", help="The cache to write."),
    ],
    cache_format: OutputFormat = None,
    force: Force = False,
    min_count: Annotated[
        int,
        Option(
            "--min-count",
            metavar="N",
            help="Leave out a token that followed an n-gram fewer than N times.",
        ),
    ] = 1,
    ngram_max: Annotated[
        int,
        Option(
            "--ngram-max",
            metavar="N",
            help="Count what follows n-grams of 2 to N tokens. "
            "Only auto uses those above 2, and they need a .lkc.",
        ),
    ] = 2,
    threads: Threads = None,
    scheduler: Annotated[
        str | None, Option("--scheduler", metavar="ADDRESS", help="Count on this Dask cluster.")
    ] = None,
    budget: BudgetOptions,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
) -> None:
    """Count a corpus into a static cache.

    \b
    Example:
      lookup create -hf HuggingFaceTB/SmolLM2-360M-Instruct -f data/corpus.txt -lcs corpus.lkc
    """
    from lookup_cli.jobs.create import Counting, create_cache, output_for

    counting = Counting(
        cache_format=cache_format,
        min_count=min_count,
        ngram_max=ngram_max,
        threads=threads,
        scheduler=scheduler,
    )
    corpus, limits = source.corpus(), budget.budget()
    target = output_for(cache, corpus, model.model, force=force)
    counting.format_for(cache)
    model_path = model.find()
    with showing_progress() as progress:
        summary, num_tokens = create_cache(corpus, target, model_path, counting, limits, progress)
    if output.as_json:
        print_json({**asdict(summary), "n_tokens": num_tokens, "skipped": corpus.omissions.files})
    else:
        print_written(cache, asdict(summary))
