"""The routes that run no model: tokens, rendered prompts, and what the server is."""

import contextlib
from importlib.metadata import version
from typing import Annotated

from pydantic import Field

from cache_formats.support.errors import FieldError
from lookup_cli.base.errors import TemplateError
from lookup_cli.engine.prompts import chat_text, token_ids
from lookup_cli.llama.shards import weights_size
from lookup_cli.protocol.bodies import Fields
from lookup_cli.protocol.completions import ChatBody
from lookup_cli.protocol.embeddings import EmbeddingHost
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.messages import CountedBody
from lookup_cli.protocol.native import settings_of
from lookup_cli.protocol.reply import Json
from lookup_cli.protocol.responses import ResponsesBody
from lookup_cli.server.embedding import EmbeddingService
from lookup_cli.server.listening import MAX_COUNTED_TOKENS
from lookup_cli.server.service import Service

Served = Service | EmbeddingService


class TokenizeBody(Fields):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: Annotated[list[int], Field(fail_fast=True)]


def tokenize(host: Host | EmbeddingHost, body: TokenizeBody) -> Json:
    tokenizer, text = host.model.tokenizer, body.content.encode(errors="replace")
    if tokenizer.surely_exceeds(text, most := _most_tokens(host)):
        raise FieldError("content", f"is past the limit of {most:,} tokens")
    tokens = tokenizer.encode(text, parse_special=body.parse_special).tolist()
    if body.add_special:
        tokens = [*tokenizer.opening.tolist(), *tokens, *tokenizer.closing.tolist()]
    if body.with_pieces:
        return {"tokens": [{"id": t, "piece": _text_or_bytes(tokenizer.piece(t))} for t in tokens]}
    return {"tokens": tokens}


def detokenize(host: Host | EmbeddingHost, body: DetokenizeBody) -> Json:
    tokenizer = host.model.tokenizer
    if len(body.tokens) > (most := _most_tokens(host)):
        raise FieldError("tokens", f"is past the limit of {most:,} tokens")
    return {"content": tokenizer.decode(token_ids("tokens", body.tokens, tokenizer.size))}


def apply_template(host: Host, body: ChatBody) -> Json:
    forms = host.model.forms
    (request,) = body.requests(host)
    return {"prompt": forms.template.as_shown(chat_text(request, forms).text)}


def count_tokens(host: Host, body: CountedBody | ResponsesBody) -> Json:
    """A prompt is counted even if it does not fit the context, since clients ask to learn that."""
    (request,) = body.requests(host)
    count = len(host.model.tokenized(request, _most_tokens(host)).prompt)
    kind = {"object": "response.input_tokens"} if isinstance(body, ResponsesBody) else {}
    return {**kind, "input_tokens": count}


def meta(service: Served) -> dict[str, int]:
    gguf, size = service.model.gguf, service.model.largest_context
    found = {"n_ctx": size, "n_ctx_train": gguf.trained_context, "n_params": gguf.num_parameters}
    with contextlib.suppress(OSError):  # The file may have been moved since it was loaded.
        found["size"] = weights_size(gguf.path)
    placed = gguf.backend.placement.gpu_bytes
    return found | {"n_vocab": service.model.tokenizer.size, "size_vram": placed}


def props(service: Served) -> Json:
    model, tokenizer = service.model, service.model.tokenizer
    marks = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return {
        "default_generation_settings": {"n_ctx": model.largest_context},
        "model_alias": service.name,
        "model_path": model.gguf.path.name,  # Its folder is no client's business.
        "modalities": {"vision": False, "audio": False},
        **{name: tokenizer.decode([token]) for name, token in marks.items() if token >= 0},
        "build_info": f"lookup {version('lookup-cli')}",
        "is_sleeping": False,
        **(_props_of_answers(service) if isinstance(service, Service) else {}),
    }


def _props_of_answers(service: Service) -> Json:
    model = service.model
    try:
        capabilities = model.template.capabilities.as_json()
    except TemplateError:  # A base model has no template.
        capabilities = {}
    settings = {"params": settings_of(service.defaults, model), "n_ctx": model.largest_context}
    return {
        "default_generation_settings": settings,
        "total_slots": model.engine.max_parallel,
        "chat_template": model.forms.source.text,
        "chat_template_caps": capabilities,
        "inexact": service.why_inexact,
    }


def _most_tokens(host: Host | EmbeddingHost) -> int:
    return max(MAX_COUNTED_TOKENS, host.model.largest_context)


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
