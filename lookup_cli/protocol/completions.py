"""OpenAI's chat completions and completions."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cache_formats.support.errors import FieldError
from lookup_cli.engine.answer import OutputParser
from lookup_cli.engine.events import (
    Call,
    Event,
    Failure,
    Finish,
    Progress,
    PromptLogprobs,
    Reasoning,
    Text,
    Token,
)
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.prompts import token_ids
from lookup_cli.engine.request import Request
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.llama.logits import Logprobs
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.protocol.bodies import (
    Nested,
    NumLogprobs,
    Objects,
    Passed,
    SampledBody,
    Switch,
    named,
)
from lookup_cli.protocol.chats import Chat, ConversationBody, Toolbox, check_role
from lookup_cli.protocol.errors import ApiError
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

Scored = list[tuple[int, Logprobs]]


class Choice:
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation, self.answer = index, generation, generation.answer
        self._tokenizer, self._num_scored = tokenizer, 1
        self.progress: Progress | None = None  # The latest, until the response has sent it.

    @property
    def num_reasoning_tokens(self) -> int:
        return 0

    def read(self, *, streams: bool) -> Json | None:
        """Return what has come since the last call, or None if there is nothing to show."""
        events, has_ended = self.generation.poll(), False
        scored: Scored = []
        for event in events:
            match event:
                case Failure(error):
                    raise error
                case Progress():
                    self.progress = event
                case PromptLogprobs(scores):
                    scored += self._of_the_prompt(scores)
                case Token(token, _, _, Logprobs() as found):
                    scored += [] if self._tokenizer.ends_generation(token) else [(token, found)]
                case Finish():
                    has_ended = True
        said = self._said(events, streams=streams)
        if not (has_ended or scored or any(said.values())):
            return None
        wants_logprobs = self.generation.request.num_logprobs is not None
        return {
            "index": self.index,
            **said,
            "logprobs": self._logprobs(scored) if wants_logprobs else None,
            "finish_reason": self._finish_reason if has_ended else None,
        }

    def caveats(self) -> Json:
        """Return why the answer is invalid, if it is. Call this off the event loop: it is slow."""
        return invalidity_of(self.answer, "max_tokens", "stop")

    def _of_the_prompt(self, scores: list[Logprobs]) -> Scored:
        start, self._num_scored = self._num_scored, self._num_scored + len(scores)
        tokens = self.generation.request.prompt_tokens[start : self._num_scored].tolist()
        return list(zip(tokens, scores, strict=True))

    @property
    def _finish_reason(self) -> str:
        return "stop" if self.answer.stop_reason in ("eos", "stop") else "length"

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, scored: Scored) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str | list[int]
    ) -> None:
        super().__init__(index, generation, tokenizer)
        self._echo, self._offset = echo if isinstance(echo, str) else tokenizer.decode(echo), 0
        # Nothing predicts a prompt's first token. It is not shown if it is a BOS that we added.
        is_added = isinstance(echo, str) and len(tokenizer.opening)
        is_shown = generation.request.scores_prompt and not is_added
        self._unscored = generation.request.prompt_tokens[: int(is_shown)].tolist()

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + "".join(event.text for event in events if isinstance(event, Token))}

    def _logprobs(self, scored: Scored) -> Json:
        decode, offsets, first, self._unscored = self._tokenizer.decode, [], self._unscored, []
        texts = [decode([token]) for token in (*first, *(token for token, _ in scored))]
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        tops = [{decode([token]): value for token, value in found.top} for _, found in scored]
        return {
            "tokens": texts,
            "token_logprobs": [*[None] * len(first), *(found.own for _, found in scored)],
            "top_logprobs": [*[None] * len(first), *tops],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        reasoning_format: str,
        *,
        shows_sources: bool = False,
    ) -> None:
        """llama-server's formats "none" and "deepseek-legacy" leave reasoning in the content."""
        super().__init__(index, generation, tokenizer)
        self._parser, self._format = OutputParser(self.answer), reasoning_format
        self._is_inside_reasoning = False
        self._sources: list[Json] | None = [] if shows_sources else None

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens

    @property
    def _finish_reason(self) -> str:
        has_called = self._parser.num_calls and self.answer.stop_reason == "eos"
        return "tool_calls" if has_called else super()._finish_reason

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        texts, calls = {"reasoning_content": "", "content": ""}, list[Call]()
        for event in self._parsed(events):
            if self._format in ("none", "deepseek-legacy"):
                texts["content"] += self._inline(event)
            match event:
                case Reasoning(text) if self._format != "none":
                    texts["reasoning_content"] += text
                case Text(text):
                    texts["content"] += text
                case Call(number, _, more) if calls and calls[-1].number == number:
                    calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + more)
                case Call():
                    calls.append(event)
        said: Json = {name: text for name, text in texts.items() if text}
        said |= (
            {"tool_calls": [_call_json(call, streams=streams) for call in calls]} if calls else {}
        )
        if self._sources:
            said["sources"], self._sources = self._sources, []
        if streams:
            return {"delta": said}
        content = None if "tool_calls" in said else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | said}

    def _parsed(self, events: list[Event]) -> Iterator[Event]:
        """For `return_sources`, tokens are parsed one by one, and each text gets its token's."""
        if self._sources is None:
            yield from self._parser.parse(events)
            return
        for given in events:
            source = given.source if isinstance(given, Token) else None
            for event in self._parser.parse([given]):
                if isinstance(event, Text | Reasoning):
                    kind = "content" if isinstance(event, Text) else "reasoning"
                    self._sources.append({"type": kind, "text": event.text, "source": source})
                yield event

    def _inline(self, event: Event) -> str:
        """Return reasoning with its marks."""
        thinking, was_inside = self.answer.form.thinking, self._is_inside_reasoning
        if not (thinking and isinstance(event, Reasoning | Text | Call)):
            return ""
        self._is_inside_reasoning = isinstance(event, Reasoning)
        if isinstance(event, Reasoning):
            return thinking.start * (not was_inside) + event.text
        return thinking.end * was_inside

    def _logprobs(self, scored: Scored) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": [*piece]}

        content = [
            entry(token, found.own) | {"top_logprobs": [entry(*other) for other in found.top]}
            for token, found in scored
        ]
        return {"content": content, "refusal": None}


def _call_json(call: Call, *, streams: bool) -> Json:
    index = {"index": call.number} if streams else {}
    if call.name is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {
        **index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }


_LEAST_RUN = 3  # Fewer tokens in a row are in both texts by chance.


def usage_of(choices: Sequence[Choice], num_per_prompt: int, tokenizer: Tokenizer) -> Json:
    firsts = [choice.answer for choice in choices[::num_per_prompt]]  # A prompt counts once.
    num_prompt = sum(answer.n_prompt for answer in firsts)
    num_completion = sum(len(choice.answer.tokens) for choice in choices)
    prediction = choices[0].generation.request.prediction_tokens
    predicted = [] if prediction is None else prediction.tolist()
    num_accepted = sum(
        num_found(predicted, tokenizer.encode_inside(choice.answer.text.encode()).tolist())
        for choice in choices
        if predicted
    )
    return {
        "prompt_tokens": num_prompt,
        "completion_tokens": num_completion,
        "total_tokens": num_prompt + num_completion,
        "prompt_tokens_details": {
            "cached_tokens": num_prompt - sum(answer.n_evaluated for answer in firsts)
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(choice.num_reasoning_tokens for choice in choices),
            "accepted_prediction_tokens": num_accepted,
            "rejected_prediction_tokens": len(predicted) * len(choices) - num_accepted,
        },
    }


def num_found(predicted: list[int], written: list[int]) -> int:
    """Count the predicted tokens that were written: 1 2 3 9 4 5 6 has six in 1 2 3 4 5 6."""
    size = min(_LEAST_RUN, len(predicted))
    unused = Counter(tuple(written[at : at + size]) for at in range(len(written)))
    found: set[int] = set()
    for at in range(len(predicted) - size + 1):
        if unused[run := tuple(predicted[at : at + size])]:
            unused[run] -= 1
            found.update(range(at, at + size))
    return min(len(found), len(written))


_MAX_MESSAGE = 1024  # Characters that end reasoning.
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
    return_sources: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Objects = []
    tool_choice: Any = None
    parallel_tool_calls: Passed[Switch] = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning: _Reasoning = ChatReasoning()
    thinking: _Reasoning = ChatReasoning()
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None
    reasoning_budget_message: Passed[Annotated[str, Field(max_length=_MAX_MESSAGE)]] = None
    reasoning_budget: Passed[Any] = named(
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
            form = body.reasoning_format or self.host.reasoning_format
            return ChatChoice(index, generation, tokenizer, form, shows_sources=body.return_sources)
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
