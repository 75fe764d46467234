"""Checking a finished answer against the whole of its schema, in bounded time."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import jsonschema
import re2
import regex
from referencing import Registry

from cache_formats.support.errors import InputError, one_line
from lookup_cli.base.limits import check_time, seconds_left, time_limit
from lookup_cli.chat.parsing.splitting import Parts
from lookup_cli.constraints.structure import Schema, Structure, Tools

MAX_UNROLLED = 1_000_000
_OPTIONS = re2.Options()
_OPTIONS.log_errors = False  # They would quote the request on stderr.


def pattern_matches(pattern: str, text: str) -> bool:
    """RE2 takes linear time. What it lacks, such as look-ahead, gets the time that is left."""
    check_time()
    if linear := _linear(pattern):
        return linear.search(text.encode(errors="replace")) is not None
    # `regex` writes repetitions out while it compiles, which no timeout covers.
    if _unrolled_length(pattern) > MAX_UNROLLED:
        raise InputError(f"a pattern is past the limit of {MAX_UNROLLED:,} characters, unrolled")
    return regex.search(pattern, text, timeout=seconds_left(), concurrent=True) is not None


def _unrolled_length(pattern: str) -> int:
    """Return an upper bound. Only the counts of groups can multiply each other."""
    found = re.findall(r"(\)?)\s*\{\s*(\d{1,12})", pattern)
    of_groups = [max(1, int(count)) for bracket, count in found if bracket]
    return (len(pattern) + sum(int(count) for _, count in found)) * math.prod(of_groups)


@functools.lru_cache(32)
def _linear(pattern: str) -> "re2._Regexp | None":
    try:
        return re2.compile(pattern.encode(errors="replace"), _OPTIONS)
    except re2.error:
        return None


_CUTS = {"length": "-n", "context": "a full context", "stop": "--stop", None: "an interrupt"}
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)


def why_invalid(
    structure: Structure,
    parts: Parts,
    stop_reason: str | None,
    names: Mapping[str, str] | None = None,
) -> str | None:
    """`names` has a front end's own words for what gave the stop reasons "length" and "stop"."""
    cuts = {reason: (names or {}).get(reason or "", own) for reason, own in _CUTS.items()}
    cut = f"the answer was cut short by {cuts[stop_reason]}" if stop_reason in cuts else None
    try:
        with time_limit(f"checking the answer against {structure.where}"):
            return _why_invalid(structure, parts, stop_reason, cut)
    except InputError as error:
        return str(error)


def _why_invalid(
    structure: Structure, parts: Parts, stop_reason: str | None, cut: str | None
) -> str | None:
    if isinstance(structure, Tools):
        if parts.has_broken_call or len(parts.calls) < structure.must_call:
            return cut or "a tool call cannot be read"
        if structure.otherwise and not parts.calls:
            return _why_invalid(structure.otherwise, parts, stop_reason, cut)
        schemas = structure.schemas()
        known = (call for call in parts.calls if call.name in schemas)
        faults = (_fault(schemas[name], json.dumps(arguments)) for name, arguments in known)
        return next(filter(None, faults), None)
    if not isinstance(structure, Schema):
        return None if stop_reason == "stop" else cut
    fault = _fault(structure, text := parts.content)
    # A number may be valid, and yet have lost its last digits.
    is_whole = not fault and text.rstrip().endswith(("}", "]", '"', "e", "l"))
    return fault if is_whole else cut or fault


def _fault(schema: Schema, text: str) -> str | None:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return "the answer is not valid JSON"
    try:
        error = jsonschema.exceptions.best_match(_validator(schema.schema).iter_errors(value))
    except TimeoutError:
        raise
    except Exception as failure:  # A schema may hold any pattern, reference or oddity.
        return f"the answer could not be checked against {schema.where}: {one_line(failure)}"
    if error is None:
        return None
    return f"the answer breaks {schema.where} at {error.json_path[:100]}: {error.message[:200]}"


def _validator(given: Any) -> Any:
    schema = json.loads(json.dumps(given if isinstance(given, bool) else dict(given)))
    kinds: list[Any] = [jsonschema.validators.validator_for(schema, _DRAFTS[0]), *_DRAFTS]
    kind = next((kind for kind in kinds if kind(kind.META_SCHEMA).is_valid(schema)), kinds[0])
    bounded = _bounded(kind, has_key_patterns='"patternProperties"' in json.dumps(schema))
    # An empty registry fetches nothing.
    return bounded(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


Keyword = Callable[[Any, Any, Any, Any], Any]  # Validator, value, instance, schema: the errors.


@functools.cache
def _bounded(kind: Any, *, has_key_patterns: bool) -> Any:
    """Return a validator class that heeds the time limit and never uses `re`, which backtracks."""
    keywords = kind.VALIDATORS | {"pattern": _pattern, "patternProperties": _pattern_properties}
    keywords["additionalProperties"] = functools.partial(
        _additional_properties, kind.VALIDATORS["additionalProperties"]
    )
    if has_key_patterns:  # jsonschema would match the keys against those with `re`.
        keywords["unevaluatedProperties"] = lambda *_: ()
    timed = {name: functools.partial(_timed, keyword) for name, keyword in keywords.items()}
    bounded = jsonschema.validators.extend(kind, timed)  # type: ignore[no-untyped-call]
    bounded.evolve = attrs.evolve  # Its own changes to a stock class at each `$schema`.
    return bounded


def _timed(keyword: Keyword, *arguments: Any) -> Any:
    check_time()
    return keyword(*arguments)


def _pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> Iterator[Exception]:
    if isinstance(instance, str) and not pattern_matches(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, instance: Any, _schema: Any) -> Any:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, inner in patterns.items():
            if pattern_matches(pattern, key):
                yield from validator.descend(value, inner, path=key, schema_path=pattern)


def _additional_properties(
    stock: Keyword, validator: Any, allowed: Any, instance: Any, schema: Any
) -> Any:
    patterns, keys = (
        schema.get("patternProperties", ()),
        instance if isinstance(instance, dict) else (),
    )
    matched = [key for key in keys if any(pattern_matches(pattern, key) for pattern in patterns)]
    named = dict.fromkeys([*schema.get("properties", ()), *matched])
    return stock(validator, allowed, instance, {"properties": named})
