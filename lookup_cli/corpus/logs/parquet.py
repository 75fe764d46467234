"""Records from a Parquet file, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from cache_formats.support.errors import InputError, blaming, one_line
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.settings import STDIN, Input
from lookup_cli.corpus.text import OnBytes

_ROWS_AT_ONCE = 256


def read_parquet(source: Input, on_bytes: OnBytes) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(
            f"{source}: reading Parquet needs pyarrow; run: pip install pyarrow"
        ) from None
    if source.path == STDIN:
        raise InputError(f"{source}: Parquet is read from its end, so it must be a file")
    with blaming(source, "read"), source.path.open("rb") as raw:
        size, number = source.path.stat().st_size, 0
        try:
            file = ParquetFile(raw)
            # Python cannot hold every date that Parquet can, and no text is in one.
            names = [it.name for it in file.schema_arrow if not pyarrow.types.is_temporal(it.type)]
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
                on_bytes(size * len(batch) // file.metadata.num_rows)
                for fields in batch.to_pylist():
                    number += 1
                    yield Record(_without_nulls(fields), f"{source}: row {number}")
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"{source}: is not valid Parquet: {one_line(error)}") from None


def _without_nulls(value: Any) -> Any:
    """Messages share one schema there, so each has the others' keys too, as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [
            {k: _without_nulls(v) for k, v in (it or {}).items() if v is not None} for it in value
        ]
    return {k: _without_nulls(v) for k, v in value.items()} if isinstance(value, dict) else value
