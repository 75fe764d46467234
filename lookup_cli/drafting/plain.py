"""`none`: plain decoding, as a drafter that never guesses."""

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import Draft, Limits, StepLogits
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation


class PlainDrafter:
    def __init__(self, speculation: Speculation, knowledge: Knowledge) -> None:
        self._empty = Draft(0)

    def sync(self, tokens: Tokens) -> None:
        """The context does not matter."""

    def propose(self, limits: Limits) -> Draft:
        return self._empty

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        """There is nothing to learn."""
