"""`generate --batch`: its options, and printing its results."""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lookup_base.errors import InputError, UsageError
from lookup_cli.corpus.settings import INPUT_FORMATS, STDIN, Input, Reading
from lookup_cli.llama.settings import DEFAULT_PARALLEL, MAX_PARALLEL, check_range
from lookup_cli.report.answers import TRY_CHAT
from lookup_cli.report.batches import BatchTotals
from lookup_cli.report.progress import showing_progress
from lookup_cli.report.terminal import note, print_json, quiet_note

if TYPE_CHECKING:
    from lookup_cli.corpus.documents import Corpus
    from lookup_cli.jobs.batch import Batch, Task

_batch = partial(Option, rich_help_panel="Batches")


@dataclass(frozen=True)
class BatchOptions:
    batch: Annotated[
        Path | None,
        _batch("--batch", metavar="FILE", help="Print a line of JSON for each request."),
    ] = None
    results: Annotated[
        Path | None,
        _batch(
            "-o",
            "--output",
            metavar="OUT",
            help="Write the lines here as they finish. Run again, it does only what is missing.",
        ),
    ] = None
    parallel: Annotated[
        int | None,
        _batch(
            "-np",
            "--parallel",
            metavar="N",
            help=f"How many at once. [default: {DEFAULT_PARALLEL}]",
        ),
    ] = None
    field: Annotated[str | None, _batch("--field", metavar="NAME", help="The prompt's field.")] = (
        None
    )
    input_format: Annotated[
        str | None,
        _batch(
            "--input-format",
            metavar="|".join(INPUT_FORMATS),
            help="[default: by its name; jsonl for -]",
        ),
    ] = None

    def corpus(self, encoding: str | None) -> "Corpus | None":
        check_range("-np", 1 if self.parallel is None else self.parallel, 1, MAX_PARALLEL)
        if self.batch is None:
            if (self.parallel or 1) > 1 or self.field or self.input_format or self.results:
                raise UsageError(
                    "-np, -o, --field and --input-format are for many requests; give --batch FILE"
                )
            return None
        from lookup_cli.corpus.documents import Corpus

        kind = self.input_format or ("jsonl" if self.batch == STDIN else None)
        reading = Reading(encoding=encoding, field=self.field, input_format=kind and kind.lower())
        corpus = Corpus([Input(self.batch)], reading, expects_logs=True)
        if self.results:
            from lookup_cli.outputs import Kind, check_output

            # Its lines are checked once the model's settings are known.
            check_output(self.results, Kind("", lambda _: True), corpus.paths, force=None)
        return corpus


def print_batch(batch: "Batch", corpus: "Corpus", path: Path | None) -> None:
    from lookup_cli.jobs.batch import tasks_of
    from lookup_cli.jobs.batch_output import BatchOutput, settings_digest

    totals, tasks = BatchTotals(), tasks_of(corpus.requests())
    with contextlib.ExitStack() as stack:
        stack.callback(batch.session.save)
        output = None if path is None else BatchOutput(path, private=corpus.is_private)
        if path and output:
            stack.callback(output.close)
            # Checking earlier answers reads the records twice, which a pipe does not allow.
            held = list(tasks) if corpus.size is None and path.stat().st_size else None
            tasks = output.resume(
                lambda: tasks_of(corpus.requests()) if held is None else held,
                settings_digest(batch),
                totals.add_earlier,
            )

        def write(results: Iterable[tuple["Task", dict[str, Any]]]) -> None:
            for task, result in results:
                if output:
                    output.add(task, result)
                else:
                    print_json(result)
                    sys.stdout.flush()
                totals.add(result)

        # A bar would be torn by results on the same terminal.
        with showing_progress(as_lines=sys.stdout.isatty() and not output) as progress:
            progress.begin("Answering", corpus.count_records(), in_bytes=False)
            progress.advance(totals.counts["earlier"])
            try:
                write(batch.run(tasks, progress, in_order=not output))
            except KeyboardInterrupt:
                write(batch.left_over())
                quiet_note(totals.summary() + ". Run it again for the rest." * bool(output))
                raise
    corpus.omissions.parts.clear()  # Each result lists its own.
    corpus.omissions.report()
    if not any(totals.counts[key] for key in ("answered", "earlier", "failed")):
        raise InputError(f"{corpus.name}: holds no requests")
    quiet_note(totals.summary())
    if (num_empty := totals.counts["empty"]) and batch.framing.is_raw:
        note(f"{num_empty:,} of the answers came out empty. {TRY_CHAT}")
    if faults := totals.faults():
        raise InputError(f"{corpus.name}: {faults}")
