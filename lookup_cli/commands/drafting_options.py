"""Options that say how to draft, and from what."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cache_formats.errors import UsageError
from lookup_cli.corpus.settings import Reading
from lookup_cli.drafting.catalog import METHODS, NGRAM_METHODS
from lookup_cli.drafting.settings import Speculation, flag_of

if TYPE_CHECKING:
    from lookup_cli.jobs.sources import Sources

_drafting = partial(Option, rich_help_panel="Drafting")
_rules = partial(
    Option, rich_help_panel="Thresholds of ngram-cache (lists are for keys of 1 to 4 tokens)"
)
_LENGTHS = ", ".join(
    f"{m.default_length} for {name}" for name, m in METHODS.items() if "draft_n_" in m.uses
)


@dataclass(frozen=True)
class SourceOptions:
    static: Annotated[
        Path | None,
        _drafting(
            "-lcs", "--lookup-cache-static", metavar="FILE", help="A cache from `lookup create`."
        ),
    ] = None
    dynamic: Annotated[
        Path | None,
        _drafting(
            "-lcd",
            "--lookup-cache-dynamic",
            metavar="FILE",
            help="A cache of earlier runs. Only `generate` adds to it.",
        ),
    ] = None

    references: Annotated[
        list[Path] | None,
        _drafting(
            "--reference",
            metavar="FILE",
            help="Text to draft from that is not in the prompt. Repeatable.",
        ),
    ] = None

    def sources(self, reading: Reading) -> "Sources":
        from lookup_cli.jobs.sources import Sources

        return Sources(self.static, self.dynamic, tuple(self.references or ()), reading)


@dataclass(frozen=True)
class DraftingOptions:
    spec_type: Annotated[
        str | None, _drafting("--spec-type", metavar="TYPE", help=f"One of {', '.join(METHODS)}.")
    ] = None
    draft_n_max: Annotated[
        int | None,
        _drafting(
            "--spec-draft-n-max",
            "--draft",
            "--draft-max",
            metavar="N",
            help=f"The longest draft. [default: {_LENGTHS}]",
        ),
    ] = None
    draft_n_min: Annotated[
        int | None,
        _drafting(
            "--spec-draft-n-min", "--draft-min", metavar="N", help="A shorter draft is not sent."
        ),
    ] = None
    prompt_lookup_min: Annotated[
        int | None,
        _drafting(
            "--prompt-lookup-min",
            metavar="N",
            help="prompt-lookup's shortest match. [default: the longest, or 5]",
        ),
    ] = None
    prompt_lookup_max: Annotated[
        int | None,
        _drafting(
            "--prompt-lookup-max",
            metavar="N",
            help="Its longest match. [default: the shortest, or 5]",
        ),
    ] = None
    context_min_sample: Annotated[
        str | None,
        _rules(
            "--context-min-sample",
            metavar="LIST",
            help="Times that a key was seen. [default: 2,2,1,1]",
        ),
    ] = None
    context_min_percent: Annotated[
        str | None,
        _rules(
            "--context-min-percent",
            metavar="LIST",
            help="Its follower's share. [default: 66,50,50,50]",
        ),
    ] = None
    dynamic_min_sample: Annotated[
        str | None, _rules("--dynamic-min-sample", metavar="LIST", help="[default: 4,3,2,2]")
    ] = None
    dynamic_min_percent: Annotated[
        str | None, _rules("--dynamic-min-percent", metavar="LIST", help="[default: 75,66,66,66]")
    ] = None
    static_min_sample: Annotated[
        int | None, _rules("--static-min-sample", metavar="N", help="[default: 2]")
    ] = None
    static_min_percent: Annotated[
        int | None, _rules("--static-min-percent", metavar="N", help="[default: 50]")
    ] = None

    def one(self, default_type: str) -> dict[str, Speculation]:
        speculation = self._speculation(self.spec_type or default_type)
        return {speculation.spec_type: speculation}

    def several(self) -> dict[str, Speculation]:
        """Return each spec type in a list with commas, or else all the n-gram drafters."""
        names = self.spec_type.split(",") if self.spec_type else NGRAM_METHODS
        return {name.strip(): self._speculation(name.strip()) for name in names}

    def _speculation(self, spec_type: str) -> Speculation:
        given: dict[str, Any] = {
            field.name: getattr(self, field.name) for field in fields(Speculation)
        }
        given = {name: _parsed(name, value) for name, value in given.items() if value is not None}
        given["spec_type"] = spec_type
        return Speculation(**given)


def _parsed(name: str, value: Any) -> Any:
    if not name.startswith(("context_", "dynamic_")):
        return value
    try:
        numbers = tuple(int(part) for part in value.split(","))
    except ValueError:
        raise UsageError(f"{flag_of(name)}: {value!r} is not a list of whole numbers") from None
    return numbers * 4 if len(numbers) == 1 else numbers
