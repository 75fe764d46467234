"""`generate --batch`: its options, its results, and what they add up to."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.cli.report.answers import TRY_CHAT, check_line, differs, is_empty
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import note, print_json, quiet_note
from lookup_cli.corpus.settings import STDIN, Input, Reading
from lookup_cli.llama.settings import Engine

if TYPE_CHECKING:
    from lookup_cli.corpus.documents import Corpus
    from lookup_cli.jobs.batch import Batch, Task


@dataclass(frozen=True)
class BatchOptions(Settings):
    PANEL = "Many prompts"

    batch: Path | None = setting("--batch", "Print a line of JSON for each request.")
    results: Path | None = setting(
        "-o --output",
        "Write the lines here as they finish. Run again, it does only what is missing.",
        metavar="OUT",
    )

    def corpus(self, source: Reading, engine: Engine) -> "Corpus | None":
        if self.batch is None:
            if (engine.parallel or 1) > 1 or source.field or source.input_format or self.results:
                raise UsageError(
                    "-np, -o, --field and --input-format are for many requests; give --batch FILE"
                )
            return None
        from lookup_cli.corpus.documents import Corpus

        kind = source.input_format or ("jsonl" if self.batch == STDIN else None)
        reading = Reading(encoding=source.encoding, field=source.field, input_format=kind)
        corpus = Corpus([Input(self.batch)], reading, expects_logs=True)
        if self.results:
            from lookup_cli.overwrites import Kind, check_output

            # Its lines are checked once the model's settings are known.
            check_output(self.results, Kind("", lambda _: True), corpus.paths, force=None)
        return corpus


def print_batch(batch: "Batch", corpus: "Corpus", path: Path | None) -> None:
    from lookup_cli.jobs.batch import BatchOutput, settings_digest, tasks_of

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


_MAX_NOTED = 16


class BatchTotals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._started, self._said = time.monotonic(), set[str]()
        self._seconds = self._plain_seconds = 0.0

    def add_earlier(self, result: Mapping[str, Any]) -> None:
        """Count an answer of an earlier run."""
        self.counts.update(
            earlier=1, invalid=bool(result.get("invalid")), differing=differs(result)
        )

    def add(self, result: Mapping[str, Any]) -> None:
        """Count a result, and say on stderr what a user should not miss in it."""
        if "error" in result:
            self.counts["failed"] += 1
            return
        self.counts.update(
            {key: result[key] for key in ("n_predict", "n_drafted", "n_accept")},
            answered=1,
            empty=is_empty(result),
            invalid=bool(result.get("invalid")),
            differing=differs(result),
        )
        if speedup := result["estimated_speedup"]:
            self._seconds += result["t_decode_ms"]
            self._plain_seconds += result["t_decode_ms"] * speedup
        if caveat := result["inexact"]:
            self._note_once(f"Answers may differ from plain decoding's: {caveat}.")
        for name in result.get("ignored_fields", ()):
            self._note_once(f"Not used: {name}.")
        if cause := result.get("invalid"):
            note(f"Warning: {result['id']}: {cause}.")
        if differs(result):
            note(f"{result['id']}: {check_line(result['check'])}")

    def summary(self) -> str:
        counts = self.counts
        speed = counts["n_predict"] / (time.monotonic() - self._started)
        parts = [f"{counts['answered']:,} answered"]
        parts += [f"{counts['earlier']:,} earlier"] * bool(counts["earlier"])
        parts += [f"{counts['invalid']:,} invalid", f"{counts['n_predict']:,} tokens"]
        parts.append(f"{speed:.1f} tokens/s in all")
        if num_drafted := counts["n_drafted"]:
            share = counts["n_accept"] / num_drafted
            parts.append(f"accepted {counts['n_accept']:,} of {num_drafted:,} ({share:.0%})")
            if self._seconds:
                parts.append(f"about {self._plain_seconds / self._seconds:.2f}x plain")
        elif counts["answered"]:
            parts.append("nothing drafted")
        return ", ".join(parts)

    def faults(self) -> str:
        """Return what makes the exit status 1, or nothing."""
        counts = self.counts
        total = counts["answered"] + counts["earlier"] + counts["failed"]
        words = {
            "failed": "requests failed; see their 'error'",
            "invalid": "answers are invalid; see their 'invalid'",
            "differing": "answers differ from plain decoding's; see their 'check'",
        }
        return ". ".join(
            f"{counts[key]:,} of {total:,} {words[key]}" for key in words if counts[key]
        )

    def _note_once(self, line: str) -> None:
        if line not in self._said and len(self._said) < _MAX_NOTED:
            self._said.add(line)
            note(line)
