"""`--check`: the same request again with plain decoding, to see whether any token differs."""

from collections.abc import Sequence
from typing import Any

from cache_formats.tables import Tokens
from lookup_cli.decoding.loop import decode
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.plain import PlainDrafter
from lookup_cli.drafting.settings import PLAIN
from lookup_cli.engine.loaded_model import LoadedModel, Request


def check_against_plain(
    model: LoadedModel, prompt: Tokens, request: Request, tokens: Sequence[int]
) -> dict[str, Any]:
    """`ask` must have the seed that gave `tokens`."""
    target = model.start(len(prompt), request)
    target.sync(prompt)
    steps = decode(PlainDrafter(PLAIN, Knowledge()), target, lambda _: False)
    for position, (token, step) in enumerate(zip(tokens, steps, strict=False)):
        if (plain := step.tokens[0]) != token:
            logits = target.root_logits()
            return {
                "identical": False,
                "position": position,
                "token": token,
                "text": model.tokenizer.decode([token]),
                "plain_token": plain,
                "plain_text": model.tokenizer.decode([plain]),
                "logit_gap": float(logits[plain] - logits[token]),
            }
    return {"identical": True}
