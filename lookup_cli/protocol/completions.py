"""OpenAI's chat completions and completions."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lookup_base.errors import FieldError
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request import Request
from lookup_cli.engine.tokenizing import token_ids
from lookup_cli.protocol.bodies import Nested, NumLogprobs, Objects, Passed, SampledBody, named
from lookup_cli.protocol.chats import Chat, ConversationBody, check_role
from lookup_cli.protocol.choices import ChatChoice, Choice, TextChoice
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.limits import MAX_CHOICES, MAX_MESSAGES
from lookup_cli.protocol.reply import Frame, Json, Reply, frame
from lookup_cli.protocol.request_fields import parse_request
from lookup_cli.protocol.toolbox import Toolbox
from lookup_cli.protocol.usage import figures_of, progress_of, usage_of

_DONE = "data: [DONE]\n\n"


class ChatReasoning(Nested):
    """As OpenRouter takes it, or with Anthropic's names."""

    effort: str | None = None
    enabled: bool | None = None
    type: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


_Reasoning = Annotated[
    ChatReasoning,
    BeforeValidator(lambda given: {"enabled": given} if isinstance(given, bool) else given or {}),
]


class ChatBody(SampledBody, ConversationBody):
    messages: Annotated[Objects, Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Objects = []
    tool_choice: Any = None
    parallel_tool_calls: Passed = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning: _Reasoning = ChatReasoning()
    thinking: _Reasoning = ChatReasoning()
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"
    reasoning_budget: Passed = named(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )

    @property
    def continues(self) -> bool | None:
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("continue_final_message", "cannot go with add_generation_prompt")
        if self.add_generation_prompt is not None:
            return not self.add_generation_prompt
        return self.continue_final_message

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None

    def checked_chat(self) -> Chat:
        for number, message in enumerate(self.messages):
            check_role("messages", number, message)
            if message["role"] != "assistant" and message.get("content") is None:
                raise FieldError("messages", f"number {number} has no content")
        if any(tool.get("type", "function") != "function" for tool in self.tools):
            raise FieldError("tools", "can only be of the type function")
        return Chat(Toolbox(self, self.tools), self.messages)

    def chat(self, host: Host) -> Chat:
        chat = self.checked_chat()
        chat.fields = {"tool_choice": self.tool_choice, "continues": self.continues}
        for asked in (self.thinking, self.reasoning):
            chat.effort = asked.effort or chat.effort
            if asked.enabled is not None or asked.type:
                is_off = asked.enabled is False or asked.type == "disabled"
                chat.fields["reasoning"] = "off" if is_off else "on"
            for budget in (asked.budget_tokens, asked.max_tokens):
                chat.fields |= {} if budget is None else {"reasoning_budget": budget}
        chat.effort = self.reasoning_effort or chat.effort
        return chat


def _as_prompts(given: object) -> object:
    is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
    return [given] if is_one else given


class TextBody(SampledBody):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    suffix: str = ""
    echo: bool = False
    best_of: int | None = None
    logprobs: Annotated[
        NumLogprobs | None, BeforeValidator(lambda given: None if given is False else given)
    ] = None

    @property
    def num_choices(self) -> int:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of", "is not supported here, unless it equals n")
        if (count := self.n * len(self.prompt)) > MAX_CHOICES:
            raise FieldError("n", f"times the prompts is past the limit of {MAX_CHOICES}")
        return count

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    def requests(self, host: Host) -> list[Request]:
        scores_prompt, size = self.echo and self.logprobs is not None, host.model.tokenizer.size
        shared = self.request(host, {"suffix": self.suffix, "scores_prompt": scores_prompt})
        prompts = (p if isinstance(p, str) else token_ids("prompt", p, size) for p in self.prompt)
        return [parse_request({"prompt": prompt}, shared) for prompt in prompts]


class Completion(Reply):
    body: SampledBody

    def begin(self, generations: list[Generation]) -> None:
        super().begin(generations)
        body, self._is_chat = self.body, isinstance(self.body, ChatBody)
        self._choices = [self._choice(*numbered) for numbered in enumerate(self.generations)]
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.host.name,
            **self.body.caveats,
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
        body, tokenizer = self.body, self.host.model.tokenizer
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
                return self._chunk(said | choice.caveats(), **figures_of(choice.answer, self.host))

            yield last if choice.answer.structure else last()

    def _chunk(self, choice: Json, **more: object) -> str:
        return frame({**self._head, "choices": [choice], **more})

    def _figures(self) -> Json:
        usage = usage_of(self._choices, self.body.n, self.host.model.tokenizer)
        return {"usage": usage, **figures_of(self._choices[0].answer, self.host)}


def _empty(choice: Choice) -> Json:
    return {"index": choice.index, "logprobs": None, "finish_reason": None}
