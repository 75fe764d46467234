"""Embeddings and reranking, in the forms of OpenAI, llama-server, Jina and TEI."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from cache_formats.support.errors import FieldError
from cache_formats.tables import Tokens
from lookup_cli.base.errors import ContextOverflowError
from lookup_cli.engine.prompts import token_ids
from lookup_cli.llama.encoder import Encoder, Vectors
from lookup_cli.protocol.bodies import Fields, Nested
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import MAX_NUMBERS, MAX_TEXTS

_BYTES_A_TOKEN = 16  # Few texts have more, so a text is first cut to this many for each token.
_INT16_PEAK = 32760  # What llama.cpp's norm 0 scales a vector's largest number to.


class EmbeddingHost(NamedTuple):
    model: Encoder
    name: str
    norm: int = 2  # As --embd-normalize, for requests that give none.
    can_unload: bool = False


class Passage(NamedTuple):
    tokens: Tokens
    num_first: int  # Those before the text itself: for reranking, the query's.


class Result(NamedTuple):
    vectors: list[Vectors]
    num_tokens: int
    seconds: float


def _as_texts(given: object) -> object:
    return given if isinstance(given, list) and not _is_tokens(given) else [given]


def _is_tokens(given: list[object]) -> bool:
    return bool(given) and isinstance(given[0], int)


Texts = Annotated[
    list[str | Annotated[list[int], Field(fail_fast=True)]],
    Field(max_length=MAX_TEXTS, fail_fast=True),
    BeforeValidator(_as_texts),
]


class EncodedBody(Fields):
    """A request that an `Encoder` answers."""

    model: str = ""
    truncate: bool = False

    def passages(self, host: EmbeddingHost) -> list[Passage]:
        """This is slow, as is `response`."""
        raise NotImplementedError

    def response(self, host: EmbeddingHost, result: Result) -> object:
        """It may hold arrays."""
        raise NotImplementedError

    def _framed(
        self, field: str, texts: Sequence[str | list[int]], model: Encoder, query: Tokens | None
    ) -> list[Passage]:
        (before, after), passages = model.frame(query), []
        room = model.largest_context - len(before) - len(after)
        if room < 1:
            raise ContextOverflowError("query", len(before), model.largest_context)
        for number, text in enumerate(texts):
            where = f"{field}[{number}]"
            if isinstance(text, str):
                own = self._tokens(where, text, model, room)
                tokens = np.concatenate([before, own, after])
            else:  # As in llama-server, ids get no marks around them.
                tokens = token_ids(where, text, model.tokenizer.size)
                tokens = self._fitting(where, tokens, model, model.largest_context)
            if not len(tokens):
                raise FieldError(where, "is empty")
            passages.append(Passage(tokens, len(before)))
        return passages

    def _tokens(self, where: str, text: str, model: Encoder, room: int) -> Tokens:
        """Of a text that is far too long, only the start is tokenized."""
        size = _BYTES_A_TOKEN * model.largest_context
        while True:
            tokens = model.tokenizer.encode(text[:size].encode(errors="replace"))
            if size >= len(text):
                return self._fitting(where, tokens, model, room)
            if len(tokens) > 2 * room:
                return self._fitting(where, tokens, model, room, is_whole=False)
            size *= 4

    def _fitting(
        self, where: str, tokens: Tokens, model: Encoder, room: int, *, is_whole: bool = True
    ) -> Tokens:
        if len(tokens) > room and not self.truncate:
            count = len(tokens) + model.largest_context - room if is_whole else None
            raise ContextOverflowError(where, count, model.largest_context)
        return tokens[:room]


class VectorsBody(EncodedBody):
    input: Texts = Field(validation_alias=AliasChoices("input", "content"))
    dimensions: Annotated[int, Field(ge=1)] | None = None
    embd_normalize: Annotated[int, Field(ge=-1, le=64)] | None = None

    CAN_GIVE_ALL_TOKENS: ClassVar[bool] = False

    def passages(self, host: EmbeddingHost) -> list[Passage]:
        model = host.model
        if model.pooling == "rank":
            raise ApiError(f"{host.name} reranks; ask it at /v1/rerank", code="not_supported")
        if model.pooling == "none" and not self.CAN_GIVE_ALL_TOKENS:
            raise ApiError(
                "with --pooling none each token has a vector; ask for those at /embeddings"
            )
        if (self.dimensions or 0) > model.width:
            raise FieldError("dimensions", f"is more than the model's {model.width}")
        passages = self._framed("input", self.input, model, None)
        num_rows = sum(len(it.tokens) if model.pooling == "none" else 1 for it in passages)
        if num_rows * model.width > MAX_NUMBERS:
            raise FieldError("input", f"would give over {MAX_NUMBERS:,} numbers; send it in parts")
        return passages

    def vectors(self, host: EmbeddingHost, result: Result) -> list[Vectors]:
        """Return the rows of each text. Those of single tokens are not normalized."""
        norm = host.norm if self.embd_normalize is None else self.embd_normalize
        norm = -1 if host.model.pooling == "none" else norm
        return [_normalized(rows[:, : self.dimensions], norm) for rows in result.vectors]


def _normalized(rows: Vectors, norm: int) -> Vectors:
    if norm < 0:
        return rows
    length = np.linalg.norm(rows[0].astype(float), norm or np.inf) / (1 if norm else _INT16_PEAK)
    return (rows / (length or 1)).astype(np.float32)


class OpenAiBody(VectorsBody):
    encoding_format: Literal["float", "base64"] = "float"

    def response(self, host: EmbeddingHost, result: Result) -> object:
        def spelled(vector: Vectors) -> object:
            is_text = self.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else vector

        data = [
            {"object": "embedding", "index": index, "embedding": spelled(rows[0])}
            for index, rows in enumerate(self.vectors(host, result))
        ]
        return {"data": data, **_head(host, result), **self.caveats}


class NativeVectorsBody(VectorsBody):
    encoding_format: Literal["float"] = "float"

    CAN_GIVE_ALL_TOKENS: ClassVar[bool] = True

    def response(self, host: EmbeddingHost, result: Result) -> object:
        found = enumerate(self.vectors(host, result))
        return [{"index": index, "embedding": rows, **self.caveats} for index, rows in found]


class Document(Nested):
    text: str
    image: None = None  # Only text is read.


_Documents = Annotated[list[str | Document], Field(max_length=MAX_TEXTS, fail_fast=True)]


class RerankBody(EncodedBody):
    query: str | Document
    documents: _Documents | None = None
    texts: _Documents | None = None  # TEI's name, which asks for its form of the response.
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_text: bool = Field(
        False, validation_alias=AliasChoices("return_text", "return_documents")
    )

    @property
    def _texts(self) -> list[str]:
        if (self.documents is None) == (self.texts is None):
            raise FieldError("documents", "must be given, or else texts")
        return list(map(_text_of, self.documents or self.texts or ()))

    def passages(self, host: EmbeddingHost) -> list[Passage]:
        if (model := host.model).pooling != "rank":
            raise ApiError(f"{host.name} embeds; name a reranking model", code="not_supported")
        room = model.largest_context // 2 if self.truncate else model.largest_context
        query = self._tokens("query", _text_of(self.query), model, room)
        return self._framed("texts" if self.texts else "documents", self._texts, model, query)

    def response(self, host: EmbeddingHost, result: Result) -> object:
        scores, texts = [float(rows[0, 0]) for rows in result.vectors], self._texts
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        is_tei, results = self.texts is not None, list[dict[str, Any]]()
        for index in order:
            results.append(
                {"index": index, "score" if is_tei else "relevance_score": scores[index]}
            )
            if self.return_text:
                text = {"text": texts[index].encode(errors="replace").decode()}
                results[-1] |= text if is_tei else {"document": text}
        if is_tei:
            return [entry | self.caveats for entry in results]
        return {"results": results, **_head(host, result), **self.caveats}


def _text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text


def _head(host: EmbeddingHost, result: Result) -> dict[str, Any]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.num_tokens)
    return {"object": "list", "model": host.name, "usage": usage}
