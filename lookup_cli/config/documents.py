"""JSON or YAML text to plain data, within limits."""

import json
from typing import Any

import yaml

from lookup_base.errors import InputError, one_line
from lookup_base.nesting import nesting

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
