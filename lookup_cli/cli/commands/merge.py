from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from cache_formats.identity import Format
from cache_formats.support.errors import UsageError
from lookup_cli.cli.options.common import ModelOptions, OutputOptions
from lookup_cli.cli.parsing import Only
from lookup_cli.cli.report.caches import print_written
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json
from lookup_cli.jobs.settings import Budget, Counting
from lookup_cli.llama.opening import open_tokenizer


def merge(
    *,
    paths: Annotated[
        list[Path],
        Argument(metavar="IN... OUT", help="The caches to add up, and then the output file."),
    ],
    counting: Annotated[Counting, Only({"cache_format"})],
    budget: Budget,
    output: OutputOptions,
    model: ModelOptions,
) -> None:
    """Add caches together, or convert one between the two formats.

    With a model, token ids are checked against its tokenizer, and a .lkc records that tokenizer.

    \b
    Example:
      lookup merge notes.bin code.lkc all.lkc
    """
    from cache_formats.merge import merge_caches
    from lookup_cli.overwrites import CACHE, check_output

    *inputs, result = paths
    if not inputs:
        raise UsageError(f"{result}: is the only file given; name the inputs, and then the output")
    target = check_output(result, CACHE, [model.model], merged=inputs, force=output.force)
    model_path = model.find()
    with showing_progress() as progress:
        progress.begin("Merging", len(inputs), in_bytes=False)
        summary = merge_caches(
            inputs,
            result,
            counting.cache_format or Format.for_name(result),
            vocabulary=open_tokenizer(model_path).vocabulary if model_path else None,
            memory_bytes=budget.num_bytes,
            scratch=budget.scratch,
            backup=target.backup,
            on_input_done=lambda: progress.advance(1),
        )
    if output.as_json:
        print_json(asdict(summary))
    else:
        print_written(result, asdict(summary))
