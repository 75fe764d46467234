"""A corpus as requests to replay: chunks of text, and the lines of a log."""

import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.support.errors import InputError, UsageError
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.chat.copies import copy_references
from lookup_cli.chat.messages import Message, spoken
from lookup_cli.chat.tools import Tool
from lookup_cli.corpus.documents import Corpus, File, Passage
from lookup_cli.corpus.logs.conversations import Conversation
from lookup_cli.corpus.logs.formats import TEXT
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import Exchange
from lookup_cli.corpus.tokens.tokenizing import Reader, needs_model
from lookup_cli.jobs.settings import Progress
from lookup_cli.spec.replay import Recording

if TYPE_CHECKING:
    from lookup_cli.chat.templates.template import ChatTemplate
    from lookup_cli.llama.tokenizer import Tokenizer


MAX_CONVERSATION_TOKENS = 1 << 17  # Then its older half goes, as it would from a model's context.
_MARK = secrets.token_hex(8)
_log = logging.getLogger("lookup")


@dataclass(frozen=True)
class Chunking:
    size: int = 4096
    drop_last: bool = False


class Recordings:
    def __init__(self, corpus: Corpus, tokenizer: "Tokenizer | None", chunking: Chunking) -> None:
        self._corpus, self._tokenizer, self._chunking = corpus, tokenizer, chunking
        self._reader = Reader(tokenizer)
        self.count = 0
        self.lacks_prompts = False
        self.live = Counter[str]()  # The tokens and steps that a log says its answers took.

    def read(self, progress: Progress) -> Iterator[Recording]:
        """Yield the requests, and refuse a corpus that has nothing to predict."""
        corpus, has_any = self._corpus, False
        for recording in self._read_all(progress):
            has_any = has_any or len(recording.completion) > 0
            self.count += 1
            yield recording
        if not has_any and (cause := corpus.omissions.why_nothing_is_left()):
            raise InputError(f"{corpus.name}: {cause}")
        corpus.omissions.report()
        if not has_any and self._chunking.drop_last:
            raise InputError(
                f"{corpus.name}: has fewer than -c {self._chunking.size} tokens, "
                "so --drop-last leaves nothing"
            )
        if not has_any:
            raise InputError(f"{corpus.name}: is empty: there is nothing to replay")

    def _read_all(self, progress: Progress) -> Iterator[Recording]:
        corpus = self._corpus
        yield from self._chunks(corpus.inline_passages())
        for file in corpus.files:
            if file.input_format == TEXT:
                size = self._reader.vocabulary_size
                yield from self._chunks(corpus.passages_of(file, size, progress.advance))
                continue
            try:
                yield from self._logged(file, progress)
            except InputError as error:
                if not file.in_folder or isinstance(error, UsageError):
                    raise
                corpus.omissions.skip_file(InputError(f"the rest of {error}"))

    def _chunks(self, passages: Iterable[Passage]) -> Iterator[Recording]:
        held, size = NO_TOKENS, self._chunking.size
        for tokens, closes in self._reader.stream(passages):
            held = np.concatenate([held, tokens])
            while len(held) >= size:
                yield Recording(NO_TOKENS, held[:size])
                held = held[size:]
            if closes and len(held) and not self._chunking.drop_last:
                yield Recording(NO_TOKENS, held)
            held = NO_TOKENS if closes else held

    def _logged(self, file: File, progress: Progress) -> Iterator[Recording]:
        corpus = self._corpus
        shapes, field = corpus.shapes(self._reader.vocabulary_size), corpus.reading.field
        for record in corpus.records(file, progress.advance):
            if isinstance(record, Conversation):
                yield from self._turns(record)
                continue
            exchange = shapes.read(record)
            if (answer := exchange.answer) is not None:
                said = (
                    record.utf8(spoken(answer))
                    if isinstance(answer, dict)
                    else corpus.unescaped(answer)
                )
                completion = self._reader.part(said, record.where, opens=False)
                own = {name: record.fields.get(name) for name in ("n_predict", "n_steps")}
                self.live.update(own if all(type(it) is int for it in own.values()) else {})
                yield Recording(self._prompt(exchange), completion, self._references(exchange))
            elif exchange.why_unanswered:
                corpus.omissions.skip_record(record.error(exchange.why_unanswered))
            else:
                raise record.lacks(*([field] if field else ["completion", "messages", "text"]))

    def _turns(self, conversation: Conversation) -> Iterator[Recording]:
        """Each prompt is the one before, its answer, and what came since. So each message is
        rendered and tokenized once, and the prompts share their memory.
        """
        messages, text, size, done = conversation.messages, NO_TOKENS, 0, 0
        if not ((answers := conversation.answers) or conversation.num_copied):
            self._corpus.omissions.skip_record(conversation.error("it has no answer"))
        for at in answers:
            new = messages[done:at]
            lead = (
                self._after_an_answer(conversation, new)
                if done
                else self._chat_prompt(conversation, new)
            )
            said = conversation.utf8(spoken(messages[at]))
            answer = self._reader.part(said, conversation.where, opens=False)
            if size > MAX_CONVERSATION_TOKENS:
                text = text[size - MAX_CONVERSATION_TOKENS // 2 : size].copy()
                size = len(text)
            start, end = size + len(lead), size + len(lead) + len(answer)
            if end > len(text):
                text = np.concatenate([text[:size], np.empty(2 * end - size, np.int32)])
            text[size:start], text[start:end], size, done = lead, answer, end, at + 1
            yield Recording(text[:start], text[start:end])

    def _after_an_answer(self, record: Record, messages: list[Message]) -> Tokens:
        stand_ins = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        if self._template is None:
            return self._as_lines(record, messages, "\n")
        try:
            shown = self._template.render([*stand_ins, *messages], is_logged=True)
        except InputError as error:
            raise record.error(str(error)) from error
        return self._template.tokenize(shown.rpartition(_MARK)[2], opens=False)

    def _as_lines(self, record: Record, messages: list[Message], lead: str = "") -> Tokens:
        lines = "".join(f"{message['role']}: {spoken(message)}\n" for message in messages)
        text = record.utf8(f"{lead}{lines}assistant: ")
        return self._reader.part(text, record.where, opens=not lead)

    def _prompt(self, exchange: Exchange) -> Tokens:
        prompt, where = exchange.prompt, exchange.record.where
        if isinstance(prompt, list):
            return self._chat_prompt(exchange.record, prompt, exchange.tools)
        is_an_answer = not exchange.is_document or "n_prompt" in exchange.record.fields
        if prompt is None and is_an_answer and not self.lacks_prompts:
            self.lacks_prompts = True
            _log.warning(
                f"{where}: has no 'prompt', so there is less to draft from; "
                "--prompt-field names another field."
            )
        content = b"" if prompt is None else self._corpus.unescaped(prompt)
        return self._reader.part(content, where, opens=True)

    def _references(self, exchange: Exchange) -> Tokens:
        """A logged call is replayed as JSON, whatever the model's own syntax."""
        if not (exchange.tools and isinstance(exchange.prompt, list) and self._tokenizer):
            return NO_TOKENS
        return copy_references(exchange.prompt, self._tokenizer, escapes=True)

    def _chat_prompt(
        self, record: Record, messages: list[Message], tools: Sequence[Tool] = ()
    ) -> Tokens:
        if self._tokenizer is None:
            raise needs_model(record.where)
        if self._template is None or not messages:
            return self._as_lines(record, messages)
        try:
            return self._template.encode(messages, tools, is_logged=True)
        except InputError as error:
            raise record.error(str(error)) from error

    @cached_property
    def _template(self) -> "ChatTemplate | None":
        from lookup_cli.chat.templates.template import ChatTemplate

        tokenizer = self._tokenizer
        return ChatTemplate(tokenizer) if tokenizer and tokenizer.model.has_chat_template else None
