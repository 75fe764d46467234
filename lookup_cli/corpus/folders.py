"""The files of a folder, as git would see them."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from cache_formats.support.errors import InputError, UsageError, blaming
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import decode, read_blocks

_VERSION_CONTROL = {".git", ".hg", ".svn"}

_SECRETS = GitIgnoreSpec.from_lines(
    """.env .env.* *.env !.env.example !.env.sample !.env.template .envrc .ssh/ .gnupg/ .aws/
    **/.kube/config **/.docker/config.json id_rsa id_dsa id_ecdsa id_ed25519 *.pem *.key *.p12 *.pfx
    *.ppk .netrc .npmrc .pypirc .pgpass .git-credentials .htpasswd credentials.json secrets.json
    secrets.yaml secrets.yml secrets.toml *.tfvars *.tfstate""".split()  # noqa: SIM905
)

Rules = list[tuple[str, GitIgnoreSpec]]  # Each .gitignore, outermost first, by its folder.


class Found(NamedTuple):
    path: Path
    size: int
    is_private: bool  # Whether some users cannot read the file.


class LeftOut(NamedTuple):
    path: Path
    why: str  # "ignored", "secret" or "excluded".


class Choice:
    """--include and --exclude, whose patterns have .gitignore syntax."""

    def __init__(self, reading: Reading) -> None:
        for flag, patterns in (("--include", reading.include), ("--exclude", reading.exclude)):
            if (wrong := next((p for p in patterns if not _is_valid(p)), None)) is not None:
                raise UsageError(f"{flag}: {wrong!r} is not a pattern such as '*.py'")
        self._wanted = GitIgnoreSpec.from_lines(reading.include or ["*"])
        self._unwanted = GitIgnoreSpec.from_lines(reading.exclude)

    def excludes(self, path: str) -> bool:
        return self._unwanted.match_file(path)

    def includes(self, *spellings: str) -> bool:
        return any(map(self._wanted.match_file, spellings))


def walk(folder: Path, choice: Choice) -> Iterator[Found | LeftOut | InputError]:
    """Yield each entry in order of name. An entry that cannot be read yields its error.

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
    waiting = [(Path(), inherited, False)]
    while waiting:
        relative, rules, is_private = waiting.pop()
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
            if entry.name in _VERSION_CONTROL or entry.name == ".gitignore":
                continue
            inner = relative / entry.name
            try:
                with blaming(folder / inner, "read"):
                    status = entry.stat(follow_symlinks=False)
            except InputError as error:
                yield error
                continue
            is_folder = stat.S_ISDIR(status.st_mode)
            is_hidden = is_private or not status.st_mode & (
                stat.S_IXOTH if is_folder else stat.S_IROTH
            )
            absolute, *names = (
                path.as_posix() + "/" * is_folder for path in (real / inner, inner, folder / inner)
            )
            if _is_ignored(rules, absolute) or not (is_folder or stat.S_ISREG(status.st_mode)):
                yield LeftOut(folder / inner, "ignored")
            elif choice.excludes(names[0]) or not (is_folder or choice.includes(*names)):
                yield LeftOut(folder / inner, "excluded")
            elif _SECRETS.match_file(names[0]):
                yield LeftOut(folder / inner, "secret")
            elif is_folder:
                below.append((inner, rules, is_hidden))
            else:
                yield Found(folder / inner, status.st_size, is_hidden)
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
    """Whether the pattern parses. git ignores a pattern that does not."""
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
