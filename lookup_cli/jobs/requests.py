"""A corpus as requests to replay: chunks of text, and the lines of a log."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.errors import InputError, UsageError
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.corpus.cuts import needs_model
from lookup_cli.corpus.documents import Corpus, Passage
from lookup_cli.corpus.reader import Reader
from lookup_cli.corpus.records import Message, Record, read_records
from lookup_cli.corpus.streams import suffix_of
from lookup_cli.decoding.replay import Request
from lookup_cli.jobs.progress import Progress

if TYPE_CHECKING:
    from lookup_cli.model.chat_template import ChatTemplate
    from lookup_cli.model.tokenizer import Tokenizer


_log = logging.getLogger("lookup")


@dataclass(frozen=True)
class Chunking:
    size: int = 4096
    drop_last: bool = False


class Requests:
    def __init__(
        self,
        corpus: Corpus,
        tokenizer: "Tokenizer | None",
        chunking: Chunking,
        prompt_field: str | None = None,
    ) -> None:
        if prompt_field and not any(map(corpus.holds_records, corpus.files)):
            raise UsageError(f"--prompt-field: applies to .jsonl files, and {corpus.name} has none")
        self._corpus, self._tokenizer, self._chunking = corpus, tokenizer, chunking
        self._reader = Reader(tokenizer)
        self._prompt_field = prompt_field
        self._has_missed_a_prompt = False

    def read(self, progress: Progress) -> Iterator[Request]:
        """Yield the requests, and refuse a corpus that has nothing to predict."""
        has_any = False
        for request in self._read_all(progress):
            has_any = has_any or len(request.completion) > 0
            yield request
        self._corpus.report_skipped()
        if not has_any and self._chunking.drop_last:
            raise InputError(
                f"{self._corpus.name}: has fewer than -c {self._chunking.size} tokens, "
                "so --drop-last leaves nothing"
            )
        if not has_any:
            raise InputError(f"{self._corpus.name}: is empty: there is nothing to replay")

    def _read_all(self, progress: Progress) -> Iterator[Request]:
        corpus = self._corpus
        yield from self._chunks(corpus.inline_passages())
        for file in corpus.files:
            if corpus.holds_records(file):
                try:
                    yield from map(
                        self._request, read_records(file.source, corpus.reading, progress.advance)
                    )
                except InputError as error:
                    if not file.in_folder or isinstance(error, UsageError):
                        raise
                    corpus.skip(InputError(f"the rest of {error}"))
            else:
                if suffix_of(file.source) == ".json" and not file.in_folder:
                    _log.warning(f"{file.source} is replayed as plain text. A log is a .jsonl.")
                size = self._reader.vocabulary_size
                yield from self._chunks(corpus.passages_of(file, size, progress.advance))

    def _chunks(self, passages: Iterable[Passage]) -> Iterator[Request]:
        held, size = NO_TOKENS, self._chunking.size
        for tokens, closes in self._reader.stream(passages):
            held = np.concatenate([held, tokens])
            while len(held) >= size:
                yield Request(NO_TOKENS, held[:size])
                held = held[size:]
            if closes and len(held) and not self._chunking.drop_last:
                yield Request(NO_TOKENS, held)
            held = NO_TOKENS if closes else held

    def _request(self, record: Record) -> Request:
        field = self._corpus.reading.field
        name = record.first_of(*([field] if field else ["completion", "messages", "text"]))
        asked = self._prompt_field or "prompt"
        if self._prompt_field and record.get(asked) is None:
            raise record.error(f"has no {asked!r}, which --prompt-field names")
        if record.holds_messages(name):
            has_opening = name != asked and record.holds_messages(asked)
            opening = record.messages(asked) if has_opening else []
            *earlier, last = opening + record.messages(name)
            while earlier and last["role"] != "assistant":
                last = earlier.pop()
            if last["role"] != "assistant":
                raise record.error(f"{name!r} has no assistant message to predict")
            answer = self._reader.part(record.spoken(last), record.where, opens=False)
            return Request(self._chat_prompt(record, earlier), answer)
        return Request(self._prompt(record, asked, name), self._field(record, name, opens=False))

    def _prompt(self, record: Record, asked: str, answered: str) -> Tokens:
        name = "messages" if record.get(asked) is None else asked
        if record.holds_messages(name):
            return self._chat_prompt(record, record.messages(name))
        if name == asked:
            return self._field(record, name, opens=True)
        if answered != "text" and not self._has_missed_a_prompt:
            self._has_missed_a_prompt = True
            _log.warning(
                f"{record.where}: has no 'prompt', so there is less to draft from; "
                "--prompt-field names another field."
            )
        return self._reader.part(b"", record.where, opens=True)

    def _field(self, record: Record, name: str, *, opens: bool) -> Tokens:
        content = self._corpus.unescaped(record.content(name, self._reader.vocabulary_size))
        return self._reader.part(content, record.where, opens=opens)

    def _chat_prompt(self, record: Record, messages: list[Message]) -> Tokens:
        if self._tokenizer is None:
            raise needs_model(record.where)
        spoken = [{"role": m["role"], "content": record.spoken(m).decode()} for m in messages]
        if self._template is None or not spoken:
            lines = "".join(f"{message['role']}: {message['content']}\n" for message in spoken)
            return self._reader.part(record.utf8(lines + "assistant: "), record.where, opens=True)
        try:
            return self._template.encode(spoken)
        except InputError as error:
            raise record.error(str(error)) from error

    @cached_property
    def _template(self) -> "ChatTemplate | None":
        from lookup_cli.model.chat_template import ChatTemplate

        tokenizer = self._tokenizer
        return ChatTemplate(tokenizer) if tokenizer and tokenizer.model.has_chat_template else None
