"""`--check`: the same request again with plain decoding, to see whether any token differs."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import ROOT, StepLogits
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.plain import PlainDrafter
from lookup_cli.drafting.settings import PLAIN
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.drafters import Drafters
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request


class _Comparer(PlainDrafter):
    """It sees each step's logits, and notes how far the expected token was behind."""

    def __init__(self, expected: Sequence[int]) -> None:
        super().__init__(PLAIN, Knowledge())
        self._expected = iter(expected)
        self.gaps: list[float] = []

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        assert logits is not None, "a model has logits"
        row = logits.logits(ROOT)
        self.gaps.append(float(row[tokens[0]] - row[next(self._expected)]))


def check_against_plain(
    model: LoadedModel, prompt: Tokens, request: Request, tokens: Sequence[int]
) -> dict[str, Any]:
    """`request` must have the seed that gave `tokens`."""
    comparer, request = _Comparer(tokens), replace(request, max_tokens=len(tokens))
    answer = Answer(len(prompt), form=model.forms.form(prompt, request))
    sequence = model.start(prompt, request, answer, Drafters(lambda: comparer))
    with contextlib.closing(model.scheduler.chunks(sequence)) as chunks:
        for position, (chunk, token) in enumerate(zip(chunks, tokens, strict=False)):
            if chunk.token != token:
                return {
                    "identical": False,
                    "position": position,
                    "token": token,
                    "text": model.tokenizer.decode([token]),
                    "plain_token": chunk.token,
                    "plain_text": model.tokenizer.decode([chunk.token]),
                    "logit_gap": comparer.gaps[position],
                }
    return {"identical": True}
