"""`generate --batch`: its options, and printing its results."""

import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lookup_base.errors import InputError, UsageError
from lookup_cli.corpus.settings import INPUT_FORMATS, STDIN, Input, Reading
from lookup_cli.llama.settings import DEFAULT_PARALLEL, MAX_PARALLEL, check_range
from lookup_cli.report.answers import TRY_CHAT, is_empty
from lookup_cli.report.progress import showing_progress
from lookup_cli.report.terminal import note, print_json, quiet_note

if TYPE_CHECKING:
    from lookup_cli.corpus.documents import Corpus
    from lookup_cli.jobs.batch import Batch

_batch = partial(Option, rich_help_panel="Batches")


@dataclass(frozen=True)
class BatchOptions:
    batch: Annotated[
        Path | None,
        _batch("--batch", metavar="FILE", help="Print a line of JSON for each request."),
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
            if (self.parallel or 1) > 1 or self.field or self.input_format:
                raise UsageError(
                    "-np, --field and --input-format are for many requests; give --batch FILE"
                )
            return None
        from lookup_cli.corpus.documents import Corpus

        kind = self.input_format or ("jsonl" if self.batch == STDIN else None)
        reading = Reading(encoding=encoding, field=self.field, input_format=kind and kind.lower())
        return Corpus([Input(self.batch)], reading, expects_logs=True)


def print_batch(batch: "Batch", corpus: "Corpus") -> None:
    started, num_answers, num_errors, num_empty, num_tokens = time.monotonic(), 0, 0, 0, 0
    said: set[str | None] = {None}
    try:
        # A bar would be torn by results on the same terminal.
        with showing_progress(as_lines=sys.stdout.isatty()) as progress:
            progress.begin("Answering", corpus.count_records(), in_bytes=False)
            for result in batch.run(corpus.requests()):
                print_json(result)
                sys.stdout.flush()
                progress.advance(1)
                num_answers += "error" not in result
                num_errors += "error" in result
                num_empty += is_empty(result)
                num_tokens += result.get("n_predict", 0)
                if (caveat := result.get("inexact")) not in said:
                    said.add(caveat)
                    note(f"Answers may differ from plain decoding's: {caveat}.")
                if cause := result.get("invalid"):
                    note(f"Warning: {result['id']}: {cause}.")
    finally:
        batch.session.save()
    corpus.omissions.report()
    if not num_answers + num_errors:
        raise InputError(f"{corpus.name}: holds no requests")
    speed = num_tokens / (time.monotonic() - started)
    quiet_note(f"{num_answers:,} answered, {num_tokens:,} tokens, {speed:.1f} tokens/s in all")
    if num_empty and batch.framing.is_raw:
        note(f"{num_empty:,} of the answers came out empty. {TRY_CHAT}")
    if num_errors:
        total = num_answers + num_errors
        raise InputError(
            f"{corpus.name}: {num_errors:,} of {total:,} requests failed; see their 'error'"
        )
