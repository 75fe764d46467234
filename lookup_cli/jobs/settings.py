"""What a caller gives a big job: its settings, and a place to report progress."""

from dataclasses import dataclass
from pathlib import Path

from cache_formats.identity import MAX_ORDER, Format
from cache_formats.support.errors import UsageError
from lookup_cli.base.limits import parse_size
from lookup_cli.base.settings import Settings, setting


@dataclass(frozen=True)
class Budget(Settings):
    memory: str | int = setting(
        "--memory", "The memory for counts. The rest spills to --scratch.", "2G", metavar="SIZE"
    )
    # The system's own folder for temporary files may be in memory.
    scratch: Path | None = setting(
        "--scratch", "Where to put temporary files.", usual="the output's folder", metavar="FOLDER"
    )

    def __post_init__(self) -> None:
        _ = self.num_bytes

    @property
    def num_bytes(self) -> int:
        return parse_size("--memory", self.memory)


@dataclass(frozen=True, kw_only=True)
class Counting(Settings):
    cache_format: Format | None = setting(
        "--format", "The cache's format.", usual="mapped for a .lkc, and otherwise llama"
    )
    min_count: int = setting(
        "--min-count",
        "Leave out a token that followed an n-gram fewer than N times.",
        1,
        bounds=(1, 2**31 - 1),
    )
    ngram_max: int = setting(
        "--ngram-max",
        "Count what follows n-grams of 2 to N tokens. "
        "Only auto uses those above 2, and they need a .lkc.",
        2,
        bounds=(2, MAX_ORDER),
    )
    threads: int | None = setting("-t --threads", "Threads.", usual="the physical cores")
    scheduler: str | None = setting("--scheduler", "Count on this Dask cluster.", metavar="ADDRESS")

    def format_for(self, output: Path) -> Format:
        cache_format = self.cache_format or Format.for_name(output)
        if self.ngram_max > 2 and cache_format is Format.LLAMA:
            raise UsageError(
                f"--ngram-max {self.ngram_max} needs a .lkc output, or --format mapped"
            )
        return cache_format


class Progress:
    """Nobody watches this one. The command line's subclass shows it."""

    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None:
        """Start a stage. `unit` names what one without a total counts."""

    def advance(self, amount: int) -> None:
        """Count so much more of the stage as done."""


SILENT = Progress()
