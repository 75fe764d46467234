"""A request's prompt as tokens, with work bounded by the size of the context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cache_formats.support.errors import FieldError
from cache_formats.tables import BREAK, Tokens
from lookup_cli.base.errors import ContextOverflowError
from lookup_cli.base.limits import time_limit
from lookup_cli.chat.copies import copy_references
from lookup_cli.chat.messages import Message
from lookup_cli.corpus.token_files import checked_ids
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.llama.tokenizer import Tokenizer


def tokenized(
    request: Request, tokenizer: Tokenizer, forms: StructuredOutputs, context_size: int
) -> Request:
    """Return the request with its prompt and prediction as tokens that fit the context."""
    if isinstance(messages := request.prompt, list):
        request = _as_chat(request, messages, forms, context_size)
    prompt = _fitting("prompt", _prompt_tokens(request, tokenizer, context_size), context_size)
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


class ChatText(NamedTuple):
    text: str
    begun: str  # As in `Request`.


def chat_text(request: Request, forms: StructuredOutputs) -> ChatText:
    """Render a request's messages. A last one of the assistant's is continued."""
    messages, template = request.prompt, forms.template
    assert isinstance(messages, list)
    last = messages[-1] if messages else {}
    can_continue = last.get("role") == "assistant" and "tool_calls" not in last
    if request.continues and not can_continue:
        raise FieldError("messages", "does not end with an assistant's text to continue")
    continues = can_continue and request.continues is not False
    if continues and len(messages) > 1 and messages[-2]["role"] == "assistant":
        raise FieldError(
            "messages", "ends with two of the assistant's, and only one can be continued"
        )
    earlier = messages[:-1] if continues else messages
    if request.reasoning_budget == 0 and template.capabilities.prints_content_alone:
        # Earlier answers then began with an empty reasoning, which no client sends back.
        blank = {"reasoning_content": ""}
        earlier = [blank | m if m["role"] == "assistant" else m for m in earlier]
    with time_limit("messages: running the chat template"):
        text = template.render(earlier, request.offered_tools, options=request.template_options)
    if not (continues and (last["content"] or last.get("reasoning_content"))):
        return ChatText(text, "")
    found = ChatText(*template.continuing(text, last))
    structure = request.tools.otherwise if request.tools else request.structure
    if structure and found.begun == "content":
        raise FieldError(
            "messages", f"ends with an answer to continue, which cannot go with {structure.where}"
        )
    return found


def _as_chat(
    request: Request, messages: list[Message], forms: StructuredOutputs, context_size: int
) -> Request:
    if len(messages) >= context_size:  # Each message takes a token at the least.
        raise ContextOverflowError("messages", None, context_size)
    template, (text, begun) = forms.template, chat_text(request, forms)
    tokens = None if template.surely_exceeds(text, context_size) else template.tokenize(text)
    request = replace(
        request, prompt=_fitting("messages", tokens, context_size), messages=messages, begun=begun
    )
    if request.tools and request.tools.may_call:
        references = copy_references(messages, template.tokenizer, escapes=template.syntax.escapes)
        return replace(request, references=references)
    return request


def _prompt_tokens(request: Request, tokenizer: Tokenizer, context_size: int) -> Tokens | None:
    """Return None for a prompt that is far too long, without tokenizing all of it."""
    prompt, suffix = request.prompt, request.suffix
    assert not isinstance(prompt, list)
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


_LONGEST_TOKEN = 16  # In bytes, on average. Text beyond what could fit is not even tokenized.


class Gap(NamedTuple):
    before: bytes
    after: bytes
    line: bytes = b""  # The line that is being typed, which goes on from `before`.
    files: Sequence[tuple[bytes, bytes]] = ()  # Other files' names and texts.


def infill_prompt(
    tokenizer: Tokenizer, gap: Gap, near: int, context: int
) -> tuple[Tokens, Tokens] | None:
    """Return the prompt, and the text that it had no room for. None if the model cannot fill in.

    The text around the gap gets `near` tokens, three quarters of them before it. Other files get
    what is left of `context`.
    """
    marks = tokenizer.infill_marks
    if min(marks["pre"], marks["suf"], marks["mid"]) < 0:
        return None
    most = _LONGEST_TOKEN * max(near, context)

    def encode(text: bytes) -> Tokens:
        return tokenizer.encode(text, parse_special=False)

    def heading(name: bytes) -> list[int]:
        return [marks["sep"], *encode(name + b"\n")] if marks["sep"] >= 0 else []

    others: list[int] = [marks["rep"], *encode(b"myproject\n")] if marks["rep"] >= 0 else []
    sizes = np.cumsum([len(name) + len(text) for name, text in gap.files][::-1])
    for name, text in gap.files[max(0, len(sizes) - 1 - int(np.searchsorted(sizes, most))) :]:
        others += heading(name[:256]) or encode(b"\n\n--- snippet ---\n\n").tolist()
        others += encode(text[-most:]).tolist()
    others += heading(b"filename")
    before, after, line = (
        encode(gap.before[-most:]),
        encode(gap.after[:most]),
        encode(gap.line[-most:]),
    )
    first, last = max(0, len(before) - 3 * (near // 4)), max(0, near // 4 - 2 - len(line))
    around: list[ArrayLike] = [
        marks["pre"],
        before[first:],
        line,
        marks["suf"],
        after[:last],
        marks["mid"],
    ]
    own = np.hstack([tokenizer.opening, *around], dtype=np.int32)
    skipped = max(0, len(others) - max(0, context - len(own)))
    extra = np.array(others, np.int32)
    left_out = np.hstack(
        [extra[:skipped], BREAK, before[:first], BREAK, after[last:]], dtype=np.int32
    )
    return np.concatenate([extra[skipped:], own]), left_out
