"""A request's prompt as tokens, with work bounded by the size of the context."""

from dataclasses import replace
from typing import Any

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.errors import FieldError, InputError
from lookup_base.time_limits import time_limit
from lookup_cli.corpus.token_files import checked_ids
from lookup_cli.engine.forms import Forms
from lookup_cli.engine.request import Request
from lookup_cli.llama.tokenizer import Tokenizer


class ContextOverflowError(InputError):
    """`count` is "9000", or "at least 8192" where tokenizing stopped early."""

    def __init__(self, field: str, count: int | None, context_size: int) -> None:
        self.field, self.context_size = field, context_size
        self.count = f"at least {context_size}" if count is None else str(count)
        super().__init__(
            f"the {'prediction' if field == 'prediction' else 'prompt'} has {self.count} tokens, "
            f"which leaves no room in a context of {context_size}; raise -c, or shorten it"
        )


def tokenized(request: Request, tokenizer: Tokenizer, forms: Forms, context_size: int) -> Request:
    """Return the request with its prompt and prediction as tokens that fit the context."""
    field = "messages" if isinstance(request.prompt, list) else "prompt"
    prompt = _fitting(field, _prompt_tokens(request, tokenizer, forms, context_size), context_size)
    if not len(prompt):
        raise FieldError("prompt", "the prompt is empty, and this model adds no BOS token")
    if isinstance(prediction := request.prediction, bytes):
        overflows = tokenizer.surely_exceeds(prediction, context_size)
        tokens = None if overflows else tokenizer.encode_inside(prediction)
        prediction = _fitting("prediction", tokens, context_size)
    if max(request.logit_bias, default=0) >= tokenizer.size:
        raise FieldError("logit_bias", f"has a key that is no token id below {tokenizer.size}")
    return replace(request, prompt=prompt, suffix=b"", prediction=prediction)


def token_ids(name: str, given: Any, vocabulary_size: int | None) -> Tokens:
    try:
        ids = np.asarray(given)
    except ValueError:  # Its rows differ in length.
        ids = np.empty((1, 1))
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iuf" or np.any(ids % 1))):
        raise FieldError(name, f"{' '.join(repr(given).split()):.60} is not one row of token ids")
    return checked_ids(ids, vocabulary_size, name)


def _prompt_tokens(
    request: Request, tokenizer: Tokenizer, forms: Forms, context_size: int
) -> Tokens | None:
    """Return None for a prompt that is far too long, without tokenizing all of it."""
    prompt, suffix = request.prompt, request.suffix
    if isinstance(prompt, list):
        if len(prompt) >= context_size:  # Each message takes a token at the least.
            return None
        template = forms.template
        with time_limit("messages: running the chat template"):
            text = template.render(prompt, request.offered_tools, options=request.template_options)
        return None if template.surely_exceeds(text, context_size) else template.tokenize(text)
    if isinstance(prompt, bytes) and tokenizer.surely_exceeds(prompt + suffix, context_size):
        return None
    if not suffix:
        return tokenizer.encode_whole(prompt) if isinstance(prompt, bytes) else prompt
    tokens = tokenizer.encode_around_gap(prompt, suffix) if isinstance(prompt, bytes) else None
    if tokens is None:
        raise FieldError("suffix", "needs a text prompt, and a model that fills in the middle")
    return tokens


def _fitting(field: str, tokens: Tokens | None, context_size: int) -> Tokens:
    if tokens is None or len(tokens) >= context_size:
        raise ContextOverflowError(field, None if tokens is None else len(tokens), context_size)
    return tokens
