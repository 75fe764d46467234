"""Messages to tokens, by the model's own template."""

import functools
import json
import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.base.errors import TemplateError
from lookup_cli.chat.messages import Message
from lookup_cli.chat.parsing.syntaxes import HERMES, Syntax, thinking_in
from lookup_cli.chat.templates import polyfills
from lookup_cli.chat.templates.capabilities import TemplateCapabilities, complete_tools
from lookup_cli.chat.templates.jinja import Jinja, TemplateSource, now_for
from lookup_cli.chat.tools import Tool, tool_instructions
from lookup_cli.llama.tokenizer import Tokenizer

Options = Mapping[str, object]  # The template's own variables.
NO_OPTIONS: Options = MappingProxyType({})


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: TemplateSource | None = None) -> None:
        self.tokenizer = tokenizer
        source = source or TemplateSource.of(tokenizer)
        self._template = Jinja(source)
        # Some templates teach Hermes's syntax in words, and leave the calls to the content.
        self._teaches_hermes = (
            "<tool_call>" in source.text and '"arguments"' in source.text.replace("\\", "")
        )
        self._controls = {
            tokenizer.decode([token]): token
            for token in tokenizer.control_tokens
            if tokenizer.piece(token)
        }
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self.capabilities = TemplateCapabilities(self._render, thinking_in(source.text))
        self._mark, self._cut = secrets.token_hex(8), secrets.token_hex(8)
        # Tags such as <think> are found even in plain text, unless it is tokenized in two parts.
        tags = (tokenizer.decode([token]) for token in tokenizer.special_tokens)
        tails = [
            re.escape(tag[1:])
            for tag in tags
            if re.fullmatch("<.+>", tag) and tag not in self._controls
        ]
        self._tag_start = re.compile(f"<(?={'|'.join(tails) or '(?!)'})")

    @functools.cached_property
    def syntax(self) -> Syntax:
        """How a live answer calls tools."""
        if not (self.capabilities.syntax or self._teaches_hermes):
            logging.getLogger("lookup").warning(
                "The chat template has no syntax for tool calls that lookup knows, "
                "so the model is told to use Hermes's."
            )
        return self.capabilities.syntax or HERMES

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        is_logged: bool = False,
        options: Options = NO_OPTIONS,
    ) -> Tokens:
        """Tokenize a conversation up to where the assistant answers."""
        return self.tokenize(self.render(messages, tools, is_logged=is_logged, options=options))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        is_logged: bool = False,
        options: Options = NO_OPTIONS,
    ) -> str:
        """Only the template can write a control token: its spelling in a message stays text.

        A live answer calls tools in a syntax that we know. A logged one may have used any.
        """
        tools = complete_tools(tools or ())
        attempts = [(tools, options)]
        if any('"default"' in json.dumps(tool, default=str) for tool in tools):
            attempts.append((polyfills.with_defaults_as_text(tools), options))
        if "reasoning_effort" in options:  # Some templates know only a few of its levels.
            attempts += [
                (t, {k: v for k, v in o.items() if k != "reasoning_effort"}) for t, o in attempts
            ]
        errors: list[TemplateError] = []
        for history in self._histories(messages, tools, is_logged, attempts[-1][1]):
            for own_tools, own_options in attempts:
                try:
                    text = self._render_adapted(history, own_tools, is_logged, own_options)
                except TemplateError as error:
                    errors.append(error)
                else:
                    return text + self._reasoning_opener(messages, text)
        raise errors[0]

    def continuing(self, prompt: str, begun: Message) -> tuple[str, str]:
        """Return `prompt` with the beginning of its answer, and which part that ends in."""
        thinking, content = self.capabilities.thinking, self._defused(begun["content"])
        if thinking is None:
            return prompt + content, "content"
        is_open = prompt.rstrip().endswith(thinking.start)
        reasoning = self._defused(begun.get("reasoning_content") or "")
        if content.lstrip().startswith(thinking.start):  # It holds the raw text.
            raw = content.lstrip().removeprefix(thinking.start).lstrip() if is_open else content
            return prompt + raw, "content" if thinking.end in raw else "reasoning"
        opening = "" if is_open else thinking.start + thinking.spacing[0]
        if reasoning and not content:
            return prompt + opening + reasoning, "reasoning"
        if reasoning or is_open:
            closing = thinking.around("").removeprefix(thinking.start + thinking.spacing[0])
            return prompt + opening + reasoning + closing + content, "content"
        return prompt + thinking.lead + content, "content"

    def as_shown(self, text: str) -> str:
        """Return a rendered prompt without the marks that keep its messages' text plain."""
        return text.replace(self._mark, "").replace(self._cut, "")

    def _histories(
        self, messages: Sequence[Message], tools: Sequence[Tool], is_logged: bool, options: Options
    ) -> Iterator[Sequence[Message]]:
        """Yield the forms of a history in the order to try them: first those that lose no text."""
        if polyfills.is_plain(messages):
            yield messages
            return
        (marked, markers), lossy = polyfills.with_markers(messages), []
        plain_tools = polyfills.with_defaults_as_text(tools)
        for number, rewrite in enumerate(polyfills.REWRITES):
            try:
                shown = self._render_adapted(rewrite(marked), plain_tools, is_logged, options)
            except TemplateError:
                shown = ""
            if num_lost := len(set(markers).difference(polyfills.MARKER.findall(shown))):
                lossy.append((num_lost, number))
            else:
                yield rewrite(messages)
        yield from (polyfills.REWRITES[number](messages) for _, number in sorted(lossy))

    def _reasoning_opener(self, messages: Sequence[Message], prompt: str) -> str:
        """After answers that show no reasoning, a model stops too, unless it is begun for it."""
        answers = (message for message in messages if message["role"] == "assistant")
        thinking = self.capabilities.thinking
        if not thinking or all(
            m.get("reasoning_content") or thinking.end in m["content"] for m in answers
        ):
            return ""
        is_decided = prompt.rstrip().endswith((thinking.start, thinking.end))
        is_switched = self.capabilities.closes_reasoning and self.capabilities.prints_content_alone
        return thinking.start + thinking.spacing[0] if is_switched and not is_decided else ""

    def _render_adapted(
        self, messages: Sequence[Message], tools: Sequence[Tool], is_logged: bool, options: Options
    ) -> str:
        capabilities = self.capabilities
        is_known = bool(tools) and (is_logged or capabilities.syntax or self._teaches_hermes)
        example = f"{self._cut}{self._mark}"  # Stands in for our own text, which keeps its tags.
        if tools and not (is_known and capabilities.supports_tools):
            has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
            parts = [
                *(message["content"] for message in messages[:has_system]),
                tool_instructions(tools, example),
            ]
            messages = [{"role": "system", "content": "\n\n".join(parts)}, *messages[has_system:]]
            tools = []
        reasons = options.get("enable_thinking") is not False
        messages = [
            {**message, "content": self._tag_start.sub(f"<{self._cut}", message["content"])}
            if message.get("role") != "assistant" and isinstance(message.get("content"), str)
            else message
            for message in capabilities.adapted(messages, reasons=reasons)
        ]
        text = self._render(*map(self._defused, (messages, tools or None, options)))
        return (
            text.replace(example, (capabilities.syntax or HERMES).example)
            if example in text
            else text
        )

    def surely_exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether a rendered prompt is so long that it is not worth tokenizing."""
        return self.tokenizer.surely_exceeds(
            self.as_shown(text).encode(errors="replace"), num_tokens
        )

    def can_resume(self, text: str) -> bool:
        """Whether `text` is tokenized the same way whatever comes before it."""
        return bool(self._control_pattern.match(text))

    def tokenize(self, text: str, *, opens: bool = True) -> Tokens:
        parts: list[Tokens] = []
        for index, part in enumerate(self._control_pattern.split(text)):
            if index % 2:
                parts.append(np.array([self._controls[part]], np.int32))
            else:
                if index and self.tokenizer.strips_after(parts[-1][0]):
                    part = part.lstrip()
                parts += self._plain(part.replace(self._mark, ""))
        tokens, opening = np.concatenate(parts), self.tokenizer.opening
        if opens and not np.array_equal(tokens[: len(opening)], opening):
            return np.concatenate([opening, tokens])
        return tokens

    def _plain(self, text: str) -> list[Tokens]:
        encode = functools.partial(self.tokenizer.encode, parse_special=False)
        first, *rest = (piece.encode(errors="replace") for piece in text.split(self._cut))
        # After a line end, so that no tokenizer puts a space in front.
        return [encode(first), *(encode(b"\n" + piece)[len(encode(b"\n")) :] for piece in rest)]

    def _defused(self, value: Any) -> Any:
        """Put a mark inside each control token's spelling, so that it is not found again."""
        if isinstance(value, str):
            return self._control_pattern.sub(lambda m: m[0][0] + self._mark + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._defused(item) for item in value]
        return value

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        options: Options = NO_OPTIONS,
    ) -> str:
        tokenizer = self.tokenizer
        bos, eos = (tokenizer.decode([t]) if t >= 0 else "" for t in (tokenizer.bos, tokenizer.eos))
        fixed = {"messages": messages, "add_generation_prompt": True, "tools": tools}
        variables = {**options, **fixed, "bos_token": bos, "eos_token": eos}
        try:
            return self._template.render(variables)
        except InputError:  # Those made only for tools need a list, and FireFunction's two more.
            listed, today = list(tools or ()), now_for(options).date().isoformat()
            more = {"tools": listed, "functions": json.dumps(listed), "datetime": today}
            return self._template.render(variables | more)
