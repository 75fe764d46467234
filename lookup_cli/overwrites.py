"""What an output may replace. The rule is checked before the work starts.

An output may replace only an empty file or a file of its own kind, and never an input. `--force`
also allows a file of another kind. A cache's earlier runs are never lost, even with `--force`.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cache_formats.runs import holds_runs, is_cache, is_static, runs_are_in
from cache_formats.support.errors import InputError, UsageError, blaming
from cache_formats.support.files import check_writable
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import ignore_bytes
from lookup_cli.corpus.token_files import read_tokens

_PLOT_EDGE_BYTES = 1 << 16


class Kind(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]  # Raising InputError counts as False.


class Output(NamedTuple):
    path: Path
    backup: Path | None = None  # Where to keep the file that the output replaces.


def _is_token_file(path: Path) -> bool:
    return next(read_tokens(Input(path), Reading(), None, ignore_bytes), None) is not None


def _is_plot(path: Path) -> bool:
    """Whether Matplotlib wrote the file. A photograph or a paper can have the same suffix."""
    with path.open("rb") as file:
        start = file.read(_PLOT_EDGE_BYTES)
        file.seek(max(0, path.stat().st_size - _PLOT_EDGE_BYTES))
        marks = (b"Software\0Matplotlib", b"<dc:title>Matplotlib", b"/Creator (Matplotlib")
        return any(mark in edge for edge in (start, file.read()) for mark in marks)


CACHE = Kind("a lookup cache", is_cache)
TOKENS = Kind("a token file", _is_token_file)
PLOT = Kind("a plot", _is_plot)


def check_output(
    path: Path,
    kind: Kind,
    inputs: Iterable[Path | None],
    *,
    force: bool | None,
    merged: Sequence[Path] = (),
) -> Output:
    """Raise if `path` may not be written. Return it, with a backup path if it needs one.

    `force` is None for a command without `--force`. `merged` are the caches that are added into the
    output, and may include the output itself.
    """
    check_writable(path)
    if not path.exists():
        return Output(path)
    if _is_among(path, inputs):
        raise UsageError(f"{path}: is an input too, and would be overwritten")
    if not path.stat().st_size or _is_among(path, merged):
        return Output(path)
    is_own_kind = _is_of(kind, path)
    if not (is_own_kind or force):
        remedy = "give another name" + ("" if force is None else ", or --force")
        raise InputError(f"{path}: exists and is not {kind.name}, so it is left alone; {remedy}")
    would_lose_runs = _would_lose_runs(path, merged)
    if would_lose_runs and not (force and kind is CACHE):
        remedy = "name it as an input too" if merged else "give another name, or delete it"
        raise InputError(f"{path}: holds earlier runs, which would be lost; {remedy}")
    # `merge a b` is a common slip for `merge a b out`.
    if would_lose_runs or (merged and is_own_kind):
        return Output(path, _backup_for(path, merged))
    return Output(path)


def check_dynamic(path: Path, inputs: Iterable[Path | None]) -> None:
    """Check that runs may be saved to `path`. A static cache may be shared, so it takes none."""
    check_output(path, CACHE, inputs, force=None, merged=[path])
    if not path.exists() or not path.stat().st_size:
        return
    if os.geteuid() not in (0, path.stat().st_uid):
        raise InputError(
            f"-lcd {path}: is another user's, and saving would make it yours; to read it, use -lcs"
        )
    if is_static(path):
        raise InputError(
            f"-lcd {path}: is a static cache, and would get your text; "
            "give it as -lcs, and -lcd a new name"
        )


def _is_among(path: Path, others: Iterable[Path | None]) -> bool:
    return any(other and os.path.exists(other) and other.samefile(path) for other in others)


def _is_of(kind: Kind, path: Path) -> bool:
    with blaming(path, "read"):
        try:
            return kind.recognises(path)
        except InputError:
            return False


def _would_lose_runs(path: Path, merged: Sequence[Path]) -> bool:
    return holds_runs(path) and not (merged and runs_are_in(path, merged))


def _backup_for(path: Path, merged: Sequence[Path]) -> Path:
    """Return a name for the backup. An older backup is replaced only if its runs are merged in."""
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    return next(
        backup
        for backup in map(path.with_name, names)
        if not os.path.lexists(backup)
        or (
            is_cache(backup)
            and not _is_among(backup, merged)
            and holds_runs(backup)
            and not _would_lose_runs(backup, merged)
        )
    )
