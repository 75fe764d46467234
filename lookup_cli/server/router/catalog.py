"""The models that a router offers, by their names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lookup_cli.models.names import loosely
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.listening import STOP_SECONDS


class Offer(NamedTuple):
    name: str
    path: Path | None  # None if it is not downloaded.
    flags: tuple[str, ...]  # Of `lookup serve`, for this model alone.
    aliases: tuple[str, ...] = ()
    loads_at_start: bool = False
    stop_seconds: float = STOP_SECONDS  # For saving, before its process is killed.


class Catalog:
    """A request's name is only ever looked up here, so it cannot name a file or a download."""

    def __init__(self, offers: Sequence[Offer], fallback: Offer | None = None) -> None:
        """`fallback` answers to any other name."""
        self.offers, self.fallback = offers, fallback
        self._exact = {offer.name: offer for offer in offers}
        self._loose = {loosely(name): it for it in offers[::-1] for name in it.aliases}
        self._loose |= {loosely(offer.name): offer for offer in offers[::-1]}

    def named(self, name: object, *, may_fall_back: bool = True) -> Offer:
        if not isinstance(name, str | None):
            raise ApiError("is not a text", param="model")
        found = name and (self._exact.get(name) or self._loose.get(loosely(name)))
        if found := found or (self.fallback if may_fall_back else None):
            return found
        if not name and len(self.offers) == 1:
            return self.offers[0]
        known = ", ".join(self._exact)
        if not name:
            raise ApiError(f"must be one of {known}", param="model")
        cause = f"no model is named {name[:100]!r}; the models here are {known}"
        raise ApiError(cause, 404, code="model_not_found")
