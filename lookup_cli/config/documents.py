"""JSON or YAML text to plain data, within limits, and the speculation settings in a deployment."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

import yaml

from cache_formats.support.errors import InputError, one_line
from lookup_cli.base.limits import nesting

MAX_CONFIG_BYTES = 1_000_000
MAX_DEPTH = 64
MAX_VALUES = 1_000_000  # Counted with every YAML alias expanded.

_FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse_document(text: str, where: str) -> Any:
    """Parse the text as JSON, or else as YAML.

    JSON is tried first, since YAML refuses tabs. YAML then also accepts JSON with a trailing comma.
    """
    if len(text.encode(errors="replace")) > MAX_CONFIG_BYTES:
        raise InputError(f"{where}: is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        try:
            value = json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            _check_size(text)
            return yaml.load(text, _Loader)
        if nesting(value) > MAX_DEPTH:
            raise RecursionError
        return value
    except RecursionError:
        raise InputError(
            f"{where}: is nested deeper than the limit of {MAX_DEPTH} levels"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}: is not valid JSON or YAML{line}: {error.problem}") from None
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:
        # PyYAML lets Python's own errors out, for a value such as the date 2024-13-45.
        raise InputError(f"{where}: cannot be read: {one_line(error)}") from None


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


class _Loader(_FastLoader):  # type: ignore[misc]
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def _check_size(text: str) -> None:
    """Refuse YAML that is too deep or expands too far, before any of its values are built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _FastLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor expands forever.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise RecursionError
        if total > MAX_VALUES:
            raise ValueError(f"its aliases expand past the limit of {MAX_VALUES:,} values")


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
