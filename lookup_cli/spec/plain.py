"""`none`: plain decoding, as a drafter that never guesses."""

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Draft, Limits, StepLogits
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import Knowledge


class PlainDrafter:
    def __init__(self, speculation: Speculation, knowledge: Knowledge) -> None:
        self._empty = Draft(0)

    def sync(self, tokens: Tokens) -> None:
        """The context does not matter."""

    def propose(self, limits: Limits) -> Draft:
        return self._empty

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        """There is nothing to learn."""
