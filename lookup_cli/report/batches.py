"""What a batch's results add up to."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lookup_cli.report.answers import check_line, differs, is_empty
from lookup_cli.report.terminal import note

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
