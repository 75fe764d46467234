"""A corpus becomes a static cache, or a token file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from cache_formats.cache import CacheSummary, write_cache
from cache_formats.identity import Format
from cache_formats.support.errors import InputError, UsageError
from cache_formats.tables import Table, Tokens
from cache_formats.tally import Tally
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.token_files import TOKEN_SUFFIXES, write_tokens
from lookup_cli.corpus.tokens.shards import count_shard, into_shards, with_seams
from lookup_cli.corpus.tokens.tokenizing import MEMO_BYTES, PassageTokenizer, on_threads, recut
from lookup_cli.jobs.settings import SILENT, Budget, Counting, Progress
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.settings import threads_or_cores
from lookup_cli.overwrites import CACHE, TOKENS, Output, check_output

_MIN_BYTES_PER_THREAD = 48 << 20


def output_for(path: Path, corpus: Corpus, model: Path | None, *, force: bool = False) -> Output:
    # An earlier cache at `path` may lie in a corpus folder. It is skipped as binary, so it is no
    # input.
    is_skipped = path.is_file() and (not path.stat().st_size or CACHE.recognises(path))
    inputs = [file.source.path for file in corpus.files if not (file.in_folder and is_skipped)]
    return check_output(path, CACHE, [model, *inputs], force=force)


def create_cache(
    corpus: Corpus,
    output: Output,
    model: Path | None,
    counting: Counting,
    budget: Budget,
    progress: Progress = SILENT,
) -> tuple[CacheSummary, int]:
    """Write the cache. Return its size, and the number of tokens counted."""
    cache_format = counting.format_for(output.path)
    orders = range(2, counting.ngram_max + 1)
    threads = min(
        threads_or_cores(counting.threads), max(1, budget.num_bytes // _MIN_BYTES_PER_THREAD)
    )
    # The tally gets half of the memory, the tokenizer's memos a quarter, and the shards the rest.
    per_thread = budget.num_bytes // threads
    shard_bytes = min(per_thread // (128 * len(orders)), 1 << 21)

    with Tally(budget.num_bytes // 2, budget.scratch or output.path.resolve().parent) as tally:
        progress.begin("Counting", corpus.size)
        tokenizer = open_tokenizer(model) if model else None
        needs_fingerprint = cache_format is Format.MAPPED or counting.scheduler
        vocabulary = tokenizer.vocabulary if tokenizer and needs_fingerprint else None
        passages = recut(
            corpus.passages(tokenizer.size if tokenizer else None, progress.advance), tokenizer
        )
        shards = into_shards(passages, shard_bytes)
        if counting.scheduler:
            from lookup_cli.jobs.cluster import count_on_cluster

            max_ahead = budget.num_bytes // (16 * shard_bytes * len(orders))
            results = count_on_cluster(
                counting.scheduler, shards, model, vocabulary, orders, max_ahead
            )
        else:
            tokenize = PassageTokenizer(tokenizer, per_thread // 4)
            results = on_threads(lambda s: count_shard(s, tokenize, orders), shards, threads)
        num_tokens = num_rows = 0
        for result in with_seams(results, orders):
            num_tokens += result.num_tokens
            for table in result.tables:
                num_rows += len(table)
                tally.add(table)
        if not num_rows and (cause := corpus.omissions.why_nothing_is_left()):
            raise InputError(f"{corpus.name}: {cause}")
        corpus.omissions.report()
        if not num_rows:
            raise InputError(
                f"{corpus.name}: is empty, or too short: counting needs 3 tokens in a row"
            )

        progress.begin("Writing the cache", None, in_bytes=False, unit="entries")
        blocks = _pruned(tally.blocks(), counting.min_count, progress)
        summary = write_cache(
            output.path,
            cache_format,
            blocks,
            vocabulary=vocabulary,
            private=corpus.is_private,
            backup=output.backup,
            scratch=budget.scratch,
        )
    return summary, num_tokens


def _pruned(blocks: Iterable[Table], min_count: int, progress: Progress) -> Iterator[Table]:
    num_kept = 0
    for block in blocks:
        progress.advance(len(block))
        if kept := (block[block.counts >= min_count] if min_count > 1 else block):
            num_kept += len(kept)
            yield kept
    if not num_kept:
        raise InputError(f"--min-count {min_count}: no n-gram occurs that often")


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
