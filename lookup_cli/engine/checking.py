"""`--check`: the same request again with plain decoding, to see whether any token differs."""

from dataclasses import replace
from typing import Any

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import ROOT, StepLogits
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.plain import PlainDrafter
from lookup_cli.drafting.settings import PLAIN
from lookup_cli.engine.draft_files import DraftFiles
from lookup_cli.engine.drafter_pool import DrafterPool
from lookup_cli.engine.events import Token
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session


class _Comparer(PlainDrafter):
    """It sees each step's logits, and notes how far the expected token was behind."""

    def __init__(self, expected: list[int]) -> None:
        super().__init__(PLAIN, Knowledge())
        self._expected = iter(expected)
        self.gaps: list[float] = []

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        assert logits is not None, "a model has logits"
        row = logits.logits(ROOT)
        self.gaps.append(float(row[tokens[0]] - row[next(self._expected)]))


def check_against_plain(model: LoadedModel, request: Request, tokens: list[int]) -> dict[str, Any]:
    """`request` must have the seed that gave `tokens`."""
    comparer = _Comparer(tokens)
    generation = Session(model, PLAIN, DraftFiles()).generate(
        replace(request, max_tokens=len(tokens)), drafters=DrafterPool(lambda: comparer)
    )
    plain_tokens = (event.id for event in generation if isinstance(event, Token))
    for position, (plain_token, token) in enumerate(zip(plain_tokens, tokens, strict=False)):
        if plain_token != token:
            generation.abort()
            return {
                "identical": False,
                "position": position,
                "token": token,
                "text": model.tokenizer.decode([token]),
                "plain_token": plain_token,
                "plain_text": model.tokenizer.decode([plain_token]),
                "logit_gap": comparer.gaps[position],
            }
    return {"identical": True}
