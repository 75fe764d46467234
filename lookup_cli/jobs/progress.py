"""How a long job tells its caller how far it is."""

from typing import Protocol


class Progress(Protocol):
    def begin(self, stage: str, total: int | None, *, in_bytes: bool = True) -> None: ...

    def advance(self, amount: int) -> None: ...


class Silent:
    def begin(self, stage: str, total: int | None, *, in_bytes: bool = True) -> None:
        """Nobody is watching."""

    def advance(self, amount: int) -> None:
        """Nobody is watching."""


SILENT = Silent()
