"""Messages to tokens, by the model's own template."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.chat.habits import Habits, complete_tools
from lookup_cli.chat.messages import Message
from lookup_cli.chat.tools import CALL_START, Tool, tool_instructions
from lookup_cli.llama.tokenizer import Tokenizer


class ChatTemplate:
    """A template comes with a downloaded file, so it runs in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._path = tokenizer.model.path
        source = tokenizer.model.metadata("tokenizer.chat_template")
        if not source:
            raise InputError(f"{self._path}: has no chat template; give -p or -f without --chat")
        self._knows_tools = CALL_START in source and '"arguments"' in source.replace("\\", "")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_template_error
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise InputError(f"{self._path}: its chat template is invalid: {error}") from error
        self._controls = {
            tokenizer.decode([token]): token
            for token in tokenizer.control_tokens
            if tokenizer.piece(token)
        }
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._habits = Habits(self._render)
        self._mark, self._cut = secrets.token_hex(8), secrets.token_hex(8)
        # Tags such as <think> are found even in plain text, unless it is tokenized in two parts.
        tags = (tokenizer.decode([token]) for token in tokenizer.special_tokens)
        tails = [
            re.escape(tag[1:])
            for tag in tags
            if re.fullmatch("<.+>", tag) and tag not in self._controls
        ]
        self._tag_start = re.compile(f"<(?={'|'.join(tails) or '(?!)'})")

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        is_logged: bool = False,
    ) -> Tokens:
        """Tokenize a conversation up to where the assistant answers."""
        return self.tokenize(self.render(messages, tools, is_logged=is_logged))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        is_logged: bool = False,
    ) -> str:
        """Only the template can write a control token: its spelling in a message stays text.

        A live answer calls tools in one syntax. A logged one is free to have used the template's.
        """
        messages, tools = self._habits.adapted(messages), complete_tools(tools or ())
        messages = [
            {**message, "content": self._tag_start.sub(f"<{self._cut}", message["content"])}
            if message.get("role") != "assistant" and isinstance(message.get("content"), str)
            else message
            for message in messages
        ]
        if tools and not (self._knows_tools or (is_logged and self._habits.shows_tools)):
            has_system = bool(messages) and messages[0]["role"] == "system"
            parts = [
                *(message["content"] for message in messages[:has_system]),
                tool_instructions(tools),
            ]
            messages = [{"role": "system", "content": "\n\n".join(parts)}, *messages[has_system:]]
            tools = None
        return self._render(self._defused(messages), self._defused(tools or None))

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

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        tokenizer = self.tokenizer
        bos, eos = (tokenizer.decode([t]) if t >= 0 else "" for t in (tokenizer.bos, tokenizer.eos))
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                add_generation_prompt=True,
                bos_token=bos,
                eos_token=eos,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"{self._path}: its chat template failed: {error}") from error


class _GenerationTag(Extension):
    """Passes over {% generation %}, which marks an answer for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
