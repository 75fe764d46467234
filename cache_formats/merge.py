"""The sum of several caches, of either format, in bounded memory."""

import itertools
import logging
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cache_formats.cache import (
    Cache,
    CacheSummary,
    check_ids_fit,
    detect_format,
    write_cache,
)
from cache_formats.dynamic import holding_off_runs
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import Learned
from cache_formats.llama_format import KEY_SLOTS, read_tables
from cache_formats.support.errors import InputError
from cache_formats.tables import Table, Totals
from cache_formats.tally import Tally


def merge_caches(
    inputs: Sequence[Path],
    output: Path,
    cache_format: Format,
    *,
    vocabulary: Vocabulary | None,
    memory_bytes: int,
    scratch: Path | None,
    backup: Path | None = None,
    on_input_done: Callable[[], None] = lambda: None,
) -> CacheSummary:
    """Write the sum of `inputs`, which may include `output`. Later inputs count as newer."""
    vocabulary = _common_vocabulary(inputs, cache_format, vocabulary)
    learned, private = Learned(), False
    folder = scratch or output.resolve().parent
    with holding_off_runs(output), Tally(memory_bytes // 2, folder) as tally:
        for path in inputs:
            tables: Iterable[Table]
            if detect_format(path) is Format.LLAMA:
                tables = read_tables(path, window_bytes=min(memory_bytes // 12, 1 << 27))
            elif cache_format is Format.LLAMA:
                cache = Cache(path)
                tables, private = cache.tables(), private or bool(cache.learned)
            else:
                cache = Cache(path)
                dropped = learned.history.pushed_out_by(cache.learned.history)
                tables = itertools.chain(cache.stored_tables(), dropped)
                learned = learned.followed_by(cache.learned)
            seen = Totals()
            for table in tables:
                seen.add(table)
                tally.add(table)
            if vocabulary:
                check_ids_fit(path, seen.max_token, vocabulary)
            on_input_done()
        if private:
            logging.getLogger("lookup").warning(
                f"{output} gets only the counts: llama.cpp's format holds no history or weights."
            )
        summary = write_cache(
            output,
            cache_format,
            tally.blocks(),
            vocabulary=vocabulary,
            learned=learned,
            private=private or not all(path.stat().st_mode & stat.S_IROTH for path in inputs),
            backup=backup,
            scratch=scratch,
        )
    return Cache(output).summary() if learned else summary


def _common_vocabulary(
    inputs: Sequence[Path], cache_format: Format, vocabulary: Vocabulary | None
) -> Vocabulary | None:
    """Return the inputs' shared vocabulary, if known. Refuse inputs that cannot be merged."""
    for path in inputs:
        if detect_format(path) is Format.LLAMA:
            continue
        cache = Cache(path)
        vocabulary = vocabulary or cache.vocabulary
        if vocabulary:
            cache.check_tokenizer(vocabulary)
        longest = max(cache.packed.orders, default=0)
        if cache_format is Format.LLAMA and longest > KEY_SLOTS:
            raise InputError(
                f"{path}: has keys of {longest} tokens, and llama.cpp's format holds "
                f"{KEY_SLOTS} at most; merge into a .lkc"
            )
    return vocabulary
