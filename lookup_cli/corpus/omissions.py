"""The files and records left out of a corpus. All are counted, and the first few are named."""

import logging
from collections import Counter
from pathlib import Path

from lookup_base.errors import InputError

_MAX_NAMED = 5
_MAX_SECRETS = 20
_log = logging.getLogger("lookup")


class Omissions:
    def __init__(self) -> None:
        self.files: Counter[str] = Counter()  # By the reason.
        self.parts: Counter[str] = Counter()  # Skipped parts of messages, by their type.
        self.num_records = 0
        self._first_records: list[InputError] = []

    def leave_out(self, path: Path, why: str) -> None:
        self.files[why] += 1
        if why == "secret" and self.files[why] <= _MAX_SECRETS:
            _log.warning(f"Skipped {path}, which may hold secrets. To read it, name it with -f.")

    def skip_file(self, error: InputError) -> None:
        self.files["unreadable"] += 1
        if self.files["unreadable"] <= _MAX_NAMED:
            _log.warning(f"Skipped {error}")

    def skip_record(self, error: InputError) -> None:
        self.num_records += 1
        self._first_records += [error][: _MAX_NAMED - len(self._first_records)]

    def why_nothing_is_left(self) -> str | None:
        return f"has no usable request: {self._first_records[0]}" if self.num_records else None

    def report(self) -> None:
        if self.files:
            _log.info(f"Skipped {_listed(self.files, 'file')}.")
        if self.num_records:
            causes = "; ".join(map(str, self._first_records))
            more = "; and more" * (self.num_records > _MAX_NAMED)
            noun = "request" if self.num_records == 1 else "requests"
            _log.warning(f"Skipped {self.num_records:,} {noun}: {causes}{more}.")
        if parts := +self.parts:
            _log.warning(f"Not read: {_listed(Counter(dict(parts.most_common(8))), 'part')}.")


def _listed(counts: Counter[str], noun: str) -> str:
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
    return f"{kinds} {noun}{'s' * (counts.total() != 1)}"
