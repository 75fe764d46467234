"""Finding the speculation settings in a whole deployment's file."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from lookup_base.errors import InputError
from lookup_cli.config.documents import parse_document

BLOCKS = ("speculator", "speculative_config", "speculative-config")
_FLAG = re.compile(r"--speculative[-_]config(?:\.([\w-]+))?")
# The flags that vLLM had before --speculative-config.
_OLD_FLAGS = {
    "--speculative-model": "model",
    "--num-speculative-tokens": "num_speculative_tokens",
    "--ngram-prompt-lookup-max": "prompt_lookup_max",
    "--ngram-prompt-lookup-min": "prompt_lookup_min",
}
_MENTION = re.compile(r"--speculative[-_](config|model)")


def find_block(document: Any, where: str) -> tuple[Any, list[str]] | None:
    """Return the speculation settings and the names of the other fields on their path, or None."""
    for path, value, others in _entries(document, "", []):
        name = path.rpartition(".")[2]
        if name in BLOCKS:
            block = parse_document(value, where) if isinstance(value, str) else value
            if not isinstance(block, dict):
                raise InputError(
                    f"{where}: {path} is {'not a set of fields' if block else 'empty'}"
                )
            return block, others
        words = value if isinstance(value, list) else [value]
        if any(isinstance(word, str) and _MENTION.search(word) for word in words):
            words = _split(value, where) if isinstance(value, str) else list(map(str, words))
            if block := _from_command(words, where):
                return block, others
    return None


def all_names(document: Any) -> list[str]:
    return [path.rpartition(".")[2] for path, _, _ in _entries(document, "", [])]


def _entries(value: Any, path: str, others: list[str]) -> Iterator[tuple[str, Any, list[str]]]:
    if not isinstance(value, dict):
        return
    names = [f"{path}{name}" for name in list(value)[:50]]
    for name, inner in value.items():
        passed = others + [other for other in names if other != f"{path}{name}"]
        yield f"{path}{name}", inner, passed
        yield from _entries(inner, f"{path}{name}.", passed)


def _split(command: str, where: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"{where}: its command cannot be read: {error}") from None


def _from_command(words: list[str], where: str, depth: int = 0) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        value = value if equals else following
        if found := _FLAG.fullmatch(flag):
            given = (
                {found[1].replace("-", "_"): value} if found[1] else parse_document(value, where)
            )
            if not isinstance(given, dict):
                raise InputError(f"{where}: {flag} is followed by {value[:60]!r}, not by JSON")
            block |= given
        elif name := _OLD_FLAGS.get(flag.replace("_", "-")):
            block[name] = value
        elif _MENTION.search(word) and depth < 3:  # As in sh -c "...".
            block |= _from_command(_split(word, where), where, depth + 1)
    return block
