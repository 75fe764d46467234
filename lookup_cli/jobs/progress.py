"""How a long job reports its progress to its caller."""

from typing import Protocol


class Progress(Protocol):
    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None: ...

    def advance(self, amount: int) -> None: ...


class Silent:
    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None:
        """Nobody is watching."""

    def advance(self, amount: int) -> None:
        """Nobody is watching."""


SILENT = Silent()
