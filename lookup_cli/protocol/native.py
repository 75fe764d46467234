"""llama-server's own routes for answers, /completion and /infill, in its field names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from cache_formats.support.errors import FieldError
from cache_formats.tables import Tokens
from lookup_cli.base.errors import ContextOverflowError
from lookup_cli.engine.events import Failure, Finish, Progress, Token
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.prompts import Gap, infill_prompt, token_ids
from lookup_cli.engine.request import Request
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.protocol.bodies import Nested, NumLogprobs, SampledBody
from lookup_cli.protocol.errors import NATIVE_PATHS, ApiError
from lookup_cli.protocol.host import MAX_CHOICES, MAX_MESSAGES, Host
from lookup_cli.protocol.reply import (
    Frame,
    Json,
    Reply,
    figures_of,
    frame,
    invalidity_of,
    progress_of,
)

Mixed = str | Annotated[list[int | str], Field(fail_fast=True)]  # Text, tokens, or both in turn.

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "context": "limit"}
_USUAL_INFILL = 128  # Tokens for an answer that has no limit.


class NativeBody(SampledBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = Field(
        1, validation_alias=AliasChoices("n_cmpl", "n")
    )
    n_probs: NumLogprobs = 0
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=64)] = []

    NAMES: ClassVar[dict[str, str]] = SampledBody.NAMES | {"max_tokens": "n_predict"}

    @property
    def num_logprobs(self) -> int | None:
        return self.n_probs or None


def _as_prompts(given: object) -> object:
    is_one = not isinstance(given, list) or not given or any(isinstance(it, int) for it in given)
    return [given] if is_one else given


class CompletionBody(NativeBody):
    prompt: Annotated[list[Mixed], Field(max_length=MAX_CHOICES), BeforeValidator(_as_prompts)]

    @property
    def num_choices(self) -> int:
        if (count := self.n * len(self.prompt)) > MAX_CHOICES:
            raise FieldError("n_cmpl", f"times the prompts is past the limit of {MAX_CHOICES}")
        return count

    def requests(self, host: Host) -> list[Request]:
        model = host.model
        prompts = [p if isinstance(p, str) else _mixed_tokens(p, model) for p in self.prompt]
        shared = self.request(host, {})
        return [parse_request({"prompt": prompt}, shared) for prompt in prompts]


class ExtraFile(Nested):
    text: str
    filename: str = "tmp"


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    prompt: str = ""

    def requests(self, host: Host) -> list[Request]:
        def utf8(text: str) -> bytes:
            return text.encode(errors="replace")

        model, shared = host.model, self.request(host, {})
        files = [(utf8(file.filename), utf8(file.text)) for file in self.input_extra]
        gap = Gap(utf8(self.input_prefix), utf8(self.input_suffix), utf8(self.prompt), files)
        answer = _USUAL_INFILL if shared.max_tokens < 0 else shared.max_tokens
        room = model.largest_context - 1 - min(2 * answer, model.largest_context // 2)
        if not (
            found := infill_prompt(
                model.tokenizer, gap, min(model.engine.batch_size, room - 4), room
            )
        ):
            raise ApiError(
                "this model has no tokens for filling in the middle", code="not_supported"
            )
        return [replace(shared, prompt=found[0], references=found[1])]


def _mixed_tokens(parts: list[int | str], model: LoadedModel) -> Tokens:
    tokenizer, size = model.tokenizer, model.largest_context
    texts = [part.encode(errors="replace") for part in parts if isinstance(part, str)]
    if len(parts) >= size or tokenizer.surely_exceeds(b"".join(texts), size):
        raise ContextOverflowError("prompt", None, size)
    ids: list[int] = tokenizer.opening.tolist() if parts and isinstance(parts[0], str) else []
    encoded = map(tokenizer.encode, texts)
    for part in parts:
        ids += next(encoded).tolist() if isinstance(part, str) else [part]
    return token_ids(
        "prompt",
        np.array(ids, object if any(abs(i) > 2**31 for i in ids) else np.int64),
        tokenizer.size,
    )


class NativeReply(Reply):
    body: NativeBody

    def whole(self) -> object:
        results = [result for index in range(len(self.generations)) for result in self._read(index)]
        return results if len(results) > 1 else results[0]

    def news(self) -> Iterator[Frame]:
        for index in range(len(self.generations)):
            generation = self.generations[index]
            if generation.is_done and generation.answer.structure:  # Checking it is slow.
                yield partial(self._frames, index)
            elif frames := self._frames(index):
                yield frames

    def _frames(self, index: int) -> str:
        return "".join(map(frame, self._read(index)))

    def failure(self, error: ApiError) -> str:
        return frame(error.as_json(NATIVE_PATHS[0]))

    def _read(self, index: int) -> Iterator[Json]:
        """Yield a stream's chunks since the last call, or the one whole result."""
        generation, body = self.generations[index], self.body
        events = generation.poll()
        for event in events:
            if isinstance(event, Failure):
                raise event.error
        said = self._said(index, [event for event in events if isinstance(event, Token)])
        progress = [event for event in events if isinstance(event, Progress)]
        if body.stream and body.return_progress and progress:
            yield self._said(index, []) | {"prompt_progress": progress_of(progress[-1])}
        if body.stream and said["tokens"]:
            yield said
        if events and isinstance(finish := events[-1], Finish):
            last = self._said(index, []) if body.stream else said
            yield _selected(last | self._ending(generation, finish), body.response_fields)

    def _said(self, index: int, tokens: list[Token]) -> Json:
        body, answer = self.body, self.generations[index].answer
        said = {
            "index": index,
            "content": "".join(token.text for token in tokens),
            "tokens": [token.id for token in tokens] if body.stream or body.return_tokens else [],
            "stop": False,
            "tokens_predicted": len(answer.tokens),
            "tokens_evaluated": answer.n_prompt,
        }
        scored = [
            self._scored(token.id, found.own)
            | {"top_logprobs": [self._scored(*t) for t in found.top]}
            for token in tokens
            if (found := token.logprobs)
        ]
        return said | ({"completion_probabilities": scored} if scored else {})

    def _scored(self, token: int, logprob: float) -> Json:
        piece = self.host.model.tokenizer.piece(token)
        spelled = {"token": piece.decode(errors="replace"), "bytes": list(piece)}
        return {"id": token, **spelled, "logprob": logprob}

    def _ending(self, generation: Generation, finish: Finish) -> Json:
        answer, model = generation.answer, self.host.model
        return {
            "stop": True,
            "model": self.host.name,
            "generation_settings": settings_of(generation.request, model),
            "prompt": model.tokenizer.decode(generation.request.prompt_tokens),
            "has_new_line": "\n" in answer.text,
            "truncated": finish.reason == "context",
            "stop_type": _STOP_TYPES[finish.reason],
            "stopping_word": finish.stop_string or "",
            "tokens_cached": answer.n_prompt - answer.n_evaluated,
            **figures_of(answer, self.host),
            **invalidity_of(answer, "n_predict", "stop"),
            **self.body.caveats,
        }


def settings_of(request: Request, model: LoadedModel) -> Json:
    sampling = vars(request.sampling.over(model.recommended).values)
    limits = {"n_predict": request.max_tokens, "max_tokens": request.max_tokens}
    return {**sampling, **limits, "stop": list(request.stop), "n_ctx": model.largest_context}


def _selected(result: Json, fields: list[str]) -> Json:
    """Keep only the named fields, if any are named. "timings/prompt_n" reaches inside."""
    found: Json = {}
    for name in fields:
        value: Any = result
        for step in name.split("/"):
            value = value.get(step) if isinstance(value, dict) else None
        found |= {} if value is None else {name: value}
    return found if fields else result
