"""Opening the caches and references that a drafter draws on."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from cache_formats.cache import Cache
from cache_formats.identity import Vocabulary
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation, flag_of


@dataclass(frozen=True)
class Sources:
    static: Path | None = None
    dynamic: Path | None = None


def open_knowledge(sources: Sources, vocabulary: Vocabulary | None) -> Knowledge:
    """Open the caches. A dynamic one that does not exist yet counts as empty."""
    knowledge = Knowledge(has_dynamic=sources.dynamic is not None)
    if sources.static:
        static = _open(sources.static, vocabulary)
        vocabulary = vocabulary or static.vocabulary
        knowledge = replace(knowledge, static=static.all_packed())
    if sources.dynamic and sources.dynamic.exists():
        dynamic = _open(sources.dynamic, vocabulary)
        knowledge = replace(
            knowledge, dynamic=dynamic.packed, dynamic_tables=dynamic.tables, memory=dynamic.memory
        )
    return knowledge


def _open(path: Path, vocabulary: Vocabulary | None) -> Cache:
    cache = Cache(path)
    if vocabulary:
        cache.check_fits(vocabulary)
    return cache


def warn_of_unused(
    speculation: Speculation, sources: Sources, spec_types: Iterable[str] = ()
) -> None:
    """Name the options that the chosen methods do not read.

    They are no error, since "the same run with --spec-type none" is how users compare.
    """
    chosen = [replace(Speculation(), spec_type=name) for name in spec_types] or [speculation]
    uses = tuple(prefix for choice in chosen for prefix in choice.method.uses)
    given = {name: flag_of(name) for name in speculation.given()}
    given |= {"static": "-lcs"} if sources.static else {}
    if unused := [flag for name, flag in given.items() if not name.startswith(uses)]:
        names = ", ".join(choice.spec_type for choice in chosen)
        logging.getLogger("lookup").warning(
            f"--spec-type {names} does not use {', '.join(unused)}."
        )
