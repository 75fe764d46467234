"""A corpus becomes a token file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from cache_formats.tables import Tokens
from lookup_base.errors import InputError, UsageError
from lookup_cli.corpus.cuts import recut
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.token_files import TOKEN_SUFFIXES, write_tokens
from lookup_cli.corpus.tokenizing import MEMO_BYTES, PassageTokenizer, on_threads
from lookup_cli.jobs.progress import SILENT, Progress
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.outputs import TOKENS, check_output


def check_token_output(output: Path, corpus: Corpus, model: Path | None, *, force: bool) -> None:
    if output.suffix.lower() not in TOKEN_SUFFIXES:
        raise UsageError(f"-o {output}: the name must end in .npy or .tokens")
    check_output(output, TOKENS, [model, *corpus.paths], force=force)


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
    num_tokens = write_tokens(output, _refusing_nothing(arrays, corpus), private=corpus.is_private)
    corpus.omissions.report()
    return num_tokens


def _refusing_nothing(arrays: Iterable[Tokens], corpus: Corpus) -> Iterator[Tokens]:
    is_empty = True
    for tokens in arrays:
        is_empty = False
        yield tokens
    if is_empty:
        raise InputError(f"{corpus.name}: is empty")
