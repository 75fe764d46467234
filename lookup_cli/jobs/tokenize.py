"""A corpus as a stream of tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cache_formats.errors import InputError, UsageError
from cache_formats.tables import Tokens
from lookup_cli.corpus.cuts import recut
from lookup_cli.corpus.documents import Corpus, Passage, split_content
from lookup_cli.corpus.encoder import Encoder
from lookup_cli.corpus.records import Content
from lookup_cli.corpus.token_files import TOKEN_SUFFIXES, write_tokens
from lookup_cli.corpus.tokenizing import PassageTokenizer, on_threads
from lookup_cli.jobs.create import check_output
from lookup_cli.jobs.models import open_tokenizer
from lookup_cli.jobs.progress import SILENT, Progress

MEMO_BYTES = 1 << 26


def check_token_output(output: Path, corpus: Corpus) -> None:
    if output.suffix.lower() not in TOKEN_SUFFIXES:
        raise UsageError(f"-o {output}: the name must end in .npy or .tokens")
    check_output(output, (file.source.path for file in corpus.files))


def tokenize_corpus(
    corpus: Corpus, output: Path, model: Path | None, threads: int, progress: Progress = SILENT
) -> int:
    """Write all documents, end to end, as a token file. Return the number of tokens."""
    progress.begin("Tokenizing", corpus.size)
    tokenizer = open_tokenizer(model) if model else None
    passages = recut(
        corpus.passages(tokenizer.size if tokenizer else None, progress.advance), tokenizer
    )
    arrays = on_threads(PassageTokenizer(tokenizer, MEMO_BYTES), passages, threads)
    num_tokens = write_tokens(output, _refusing_nothing(arrays, corpus))
    corpus.report_skipped()
    return num_tokens


def _refusing_nothing(arrays: Iterable[Tokens], corpus: Corpus) -> Iterator[Tokens]:
    is_empty = True
    for tokens in arrays:
        is_empty = False
        yield tokens
    if is_empty:
        raise InputError(f"{corpus.name}: is empty")


class Reader:
    """Tokenizes on the calling thread, so that nothing runs beside a timed replay."""

    def __init__(self, encoder: Encoder | None) -> None:
        self.encoder = encoder
        self.vocabulary_size = encoder.size if encoder else None
        self._tokenize = PassageTokenizer(encoder, MEMO_BYTES)

    def stream(self, passages: Iterable[Passage]) -> Iterator[tuple[Tokens, bool]]:
        """Yield each passage's tokens, and whether its document ends there."""
        for passage in recut(passages, self.encoder):
            yield self._tokenize(passage), passage.closes

    def documents(self, passages: Iterable[Passage], max_tokens: int) -> Iterator[Tokens]:
        """Yield each document whole. One that passes `max_tokens` is yielded at once, cut short."""
        parts, size = [], 0
        for tokens, closes in self.stream(passages):
            parts.append(tokens)
            size += len(tokens)
            if closes or size > max_tokens:
                yield np.concatenate(parts)
                parts = []

    def part(self, content: Content, where: str, *, opens: bool) -> Tokens:
        """Tokenize a prompt (with BOS) or a completion (without)."""
        if not isinstance(content, bytes):
            return content
        passages = recut(split_content(content, where), self.encoder)
        parts = [
            self._tokenize(passage._replace(opens=False, closes=False)) for passage in passages
        ]
        opening = self.encoder.opening if opens and self.encoder else np.empty(0, np.int32)
        return np.concatenate([opening, *parts])
