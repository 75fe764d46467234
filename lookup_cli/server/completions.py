"""OpenAI's chat completions and completions."""

import secrets
import time
from collections.abc import Iterator

from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request import Request
from lookup_cli.server.answering import Frame, Json, Reply, frame
from lookup_cli.server.bodies import ChatBody, SampledBody, TextBody
from lookup_cli.server.choices import ChatChoice, Choice, TextChoice
from lookup_cli.server.errors import ApiError
from lookup_cli.server.requests import requests_of
from lookup_cli.server.usage import progress_of, timings_of, usage_of

_DONE = "data: [DONE]\n\n"


class Completion(Reply):
    body: SampledBody

    def requests(self) -> list[Request]:
        return requests_of(self.body, self.service)

    def begin(self) -> None:
        body, self._is_chat = self.body, isinstance(self.body, ChatBody)
        self._choices = [self._choice(*numbered) for numbered in enumerate(self.generations)]
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.service.name,
            **self.caveats,
            **({"usage": None} if body.stream and body.stream_options.include_usage else {}),
        }

    def whole(self) -> Json:
        choices = [
            (choice.read(streams=False) or {}) | choice.caveats() for choice in self._choices
        ]
        return {**self._head, "choices": choices, **self._figures()}

    def opening(self) -> Iterator[Frame]:
        for choice in self._choices if self._is_chat else ():
            yield self._chunk(_empty(choice) | {"delta": {"role": "assistant", "content": ""}})

    def news(self) -> Iterator[Frame]:
        for choice in self._choices:
            yield from self._news_of(choice)

    def closing(self) -> Iterator[Frame]:
        if self.body.stream_options.include_usage:
            yield lambda: frame({**self._head, "choices": [], **self._figures()})
        yield _DONE

    def failure(self, error: ApiError) -> str:
        return frame(error.as_json()) + _DONE

    def _choice(self, index: int, generation: Generation) -> Choice:
        body, tokenizer = self.body, self.service.model.tokenizer
        if isinstance(body, ChatBody):
            return ChatChoice(index, generation, tokenizer, body.reasoning_format)
        assert isinstance(body, TextBody)
        return TextChoice(
            index, generation, tokenizer, body.prompt[index // body.n] if body.echo else ""
        )

    def _news_of(self, choice: Choice) -> Iterator[Frame]:
        said, progress = choice.read(streams=True), choice.progress
        if progress and self.body.return_progress:
            choice.progress = None
            nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
            yield self._chunk(_empty(choice) | nothing, prompt_progress=progress_of(progress))
        if said and not choice.answer.stop_reason:
            yield self._chunk(said)
        elif said:
            if said.get("delta"):  # Some clients stop reading at a chunk that has a finish_reason.
                yield self._chunk(said | {"finish_reason": None})
                said |= {"delta": {}, "logprobs": None}

            def last() -> str:
                return self._chunk(said | choice.caveats(), timings=timings_of(choice.answer))

            yield last if choice.answer.structure else last()

    def _chunk(self, choice: Json, **more: object) -> str:
        return frame({**self._head, "choices": [choice], **more})

    def _figures(self) -> Json:
        usage = usage_of(self._choices, self.body.n, self.service.model.tokenizer)
        return {"usage": usage, "timings": timings_of(self._choices[0].answer)}


def _empty(choice: Choice) -> Json:
    return {"index": choice.index, "logprobs": None, "finish_reason": None}
