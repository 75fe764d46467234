from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from cache_formats.identity import Format
from cache_formats.support.errors import UsageError
from lookup_cli.cli.options.common import (
    BudgetOptions,
    Force,
    ModelOptions,
    OutputFormat,
    OutputOptions,
)
from lookup_cli.cli.report.caches import print_written
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import print_json
from lookup_cli.llama.files import open_tokenizer


def merge(
    *,
    paths: Annotated[
        list[Path],
        Argument(metavar="IN... OUT", help="The caches to add up, and then the output file."),
    ],
    cache_format: OutputFormat = None,
    force: Force = False,
    budget: BudgetOptions,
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
    from cache_formats.small_files import uncompiled_if_small
    from lookup_cli.overwrites import CACHE, check_output

    *inputs, result = paths
    if not inputs:
        raise UsageError(f"{result}: is the only file given; name the inputs, and then the output")
    target = check_output(result, CACHE, [model.model], merged=inputs, force=force)
    limits, model_path = budget.budget(), model.find()
    with showing_progress() as progress, uncompiled_if_small(inputs):
        progress.begin("Merging", len(inputs), in_bytes=False)
        summary = merge_caches(
            inputs,
            result,
            cache_format or Format.for_name(result),
            vocabulary=open_tokenizer(model_path).vocabulary if model_path else None,
            memory_bytes=limits.memory,
            scratch=limits.scratch,
            backup=target.backup,
            on_input_done=lambda: progress.advance(1),
        )
    if output.as_json:
        print_json(asdict(summary))
    else:
        print_written(result, asdict(summary))
