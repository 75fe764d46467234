"""Counting shards on a Dask cluster. Workers get the text, and read only the model's file."""

import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cache_formats.identity import Vocabulary
from cache_formats.support.errors import InputError, one_line
from lookup_cli.corpus.tokens.shards import Shard, ShardCounts, count_shard
from lookup_cli.corpus.tokens.tokenizing import PassageTokenizer, in_order
from lookup_cli.llama.opening import open_tokenizer

_CONNECT_SECONDS = 10
_WORKER_MEMO_BYTES = 1 << 27


def count_on_cluster(
    address: str,
    shards: Iterable[Shard],
    model: Path | None,
    vocabulary: Vocabulary | None,
    orders: range,
    max_ahead: int,
) -> Iterator[ShardCounts]:
    """Yield each shard's counts in turn. Dask runs a lost worker's shards again elsewhere."""
    try:
        import distributed
    except ImportError:
        raise InputError(
            '--scheduler: needs Dask; run `pip install ".[cluster]"` in a clone'
        ) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    # A client that fails to connect still runs a thread, and must be closed here. Left to the
    # garbage collector, it takes a lock of Dask's at any moment, and can block the next client.
    client = distributed.Client.__new__(distributed.Client)
    try:
        distributed.Client.__init__(client, address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:  # TypeError: TLS is not set up.
        client.close()
        raise InputError(f"--scheduler {address}: cannot connect: {error}") from error

    def num_ahead() -> int:
        return max(2, min(2 * sum(client.nthreads().values()), max_ahead))

    def submit(shard: Shard) -> Any:
        task = functools.partial(
            _count, _Opaque(shard), model and model.absolute(), vocabulary, orders
        )
        return client.submit(task, pure=False)

    with client:
        try:
            if not client.nthreads():
                logging.getLogger("lookup").warning(f"Waiting for a worker to join {address}.")
            yield from in_order(submit, shards, num_ahead)
        except (InputError, MemoryError):
            raise
        # Dask's errors share no base class, and workers' errors end up here.
        except Exception as error:
            cause = one_line(error)
            raise InputError(f"--scheduler {address}: the cluster failed: {cause}") from error


class _Opaque:
    """Keeps Dask from searching a shard for tasks, and from printing it in a key."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard


def _count(
    wrapped: _Opaque, model: Path | None, vocabulary: Vocabulary | None, orders: range
) -> ShardCounts:
    return count_shard(wrapped.shard, _worker_tokenizer(model, vocabulary), orders)


@functools.lru_cache(maxsize=1)
def _worker_tokenizer(model: Path | None, vocabulary: Vocabulary | None) -> PassageTokenizer:
    try:
        tokenizer = open_tokenizer(model) if model else None
    except InputError as error:
        raise InputError(f"on a worker: {error}") from None
    if tokenizer and tokenizer.vocabulary != vocabulary:
        raise InputError(f"on a worker: {model}: is {tokenizer.vocabulary}, not {vocabulary}")
    return PassageTokenizer(tokenizer, _WORKER_MEMO_BYTES)
