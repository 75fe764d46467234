"""The files of a folder, as git would see them."""

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from cache_formats.errors import InputError, blaming
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.streams import read_blocks
from lookup_cli.corpus.text import decode

_VERSION_CONTROL = {".git", ".hg", ".svn"}

Rules = list[tuple[str, GitIgnoreSpec]]  # Each .gitignore, outermost first, by its folder.


def walk(folder: Path) -> Iterator[Path | InputError | None]:
    """Yield each regular file in order of name, and None for each ignored file or folder.

    A folder below that cannot be read gives its error.
    Links are not followed: they could loop, or count a file twice.
    """
    real = folder.resolve()
    top = next((above for above in (real, *real.parents) if (above / ".git").exists()), real)
    inherited = [
        rule
        for above in reversed(real.parents)
        if above.is_relative_to(top)
        for rule in _rules(above)
    ]
    # A folder that is named on purpose is read, even if its repository ignores it.
    if any(_is_ignored(inherited, f"{path.as_posix()}/") for path in (real, *real.parents)):
        inherited = []
    waiting = [(Path(), inherited)]
    while waiting:
        relative, rules = waiting.pop()
        try:
            with blaming(folder / relative, "read"):
                entries = sorted(os.scandir(real / relative), key=lambda entry: entry.name)
            rules = rules + _rules(real / relative)
        except InputError as error:
            if relative == Path():
                raise
            yield error
            continue
        below = []
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name in _VERSION_CONTROL or entry.name == ".gitignore":
                continue
            if _is_ignored(rules, Path(entry.path).as_posix() + "/" * is_folder):
                yield None
            elif is_folder:
                below.append((relative / entry.name, rules))
            elif entry.is_file(follow_symlinks=False):
                yield folder / relative / entry.name
            else:
                yield None
        waiting += reversed(below)


def _rules(folder: Path) -> Rules:
    source = Input(folder / ".gitignore")
    if not source.path.is_file():
        return []
    lines = "".join(
        decode(source, read_blocks(source), Reading(encoding="utf-8"), lenient=True)
    ).split("\n")
    return [
        (folder.as_posix().rstrip("/") + "/", GitIgnoreSpec.from_lines(filter(_is_valid, lines)))
    ]


def _is_valid(pattern: str) -> bool:
    """git passes over a pattern that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([pattern])
    except ValueError:
        return False
    return True


def _is_ignored(rules: Rules, path: str) -> bool:
    for base, spec in reversed(rules):
        if path != base and path.startswith(base):
            verdict = spec.check_file(path.removeprefix(base)).include
            if verdict is not None:
                return verdict
    return False
