"""The file formats that hold records, how to recognise each, and the reading of tables."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.corpus.logs import exports
from lookup_cli.corpus.logs.json_records import read_json, read_json_lines
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import NAMES
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import MAX_LINE_CHARACTERS, decode, glimpse, numbered_lines, read_blocks

MAX_HEADER_LINE = 30


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    num_known: int


def find_header(lines: Sequence[str], known: Collection[str]) -> Header | None:
    """Return the first line with the most known column names, or None if no line has any.

    The separator is the one that splits that line into the most cells.
    """
    found = []
    for (number, line), separator in itertools.product(enumerate(lines), ",;\t"):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator), [])
            if num_known := len({name for name in map(_name, cells) if name in known}):
                found.append(Header(number, separator, cells, num_known))
    # After an odd number of quotes, a line is most likely part of a cell.
    num_quotes = [0, *itertools.accumulate(line.count('"') for line in lines)]
    return max(
        found,
        key=lambda h: (-(num_quotes[h.line] % 2), h.num_known, -h.line, len(h.cells)),
        default=None,
    )


def read_csv(
    source: Input, texts: Iterator[str], known: Collection[str]
) -> Iterator[Record | InputError]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = (line + "\n" for _, line in numbered_lines(source, texts))
    first = list(itertools.islice(lines, MAX_HEADER_LINE))
    header = find_header(first, known)
    if header is None:
        raise InputError(
            f"{source}: has no header with a column such as 'prompt' or 'completion' in its first "
            f"{MAX_HEADER_LINE} lines; name the columns with --field and --prompt-field"
        )
    names = [_name(cell) for cell in header.cells]
    if twice := next((name for name in known if names.count(name) > 1), None):
        raise InputError(f"{source}: line {header.line + 1}: two columns are named {twice!r}")
    rows = csv.reader(
        itertools.chain(first[header.line + 1 :], lines),
        delimiter=header.separator,
        skipinitialspace=any(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    while True:
        where = f"{source}: line {header.line + rows.line_num + 2}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{where}: is not valid CSV: {error}") from None
        if len(names) == 1:  # With one column there is no separator.
            cells = [header.separator.join(cells)]
        used = (cell for name, cell in zip(names, cells, strict=False) if name in known)
        if not any(map(str.strip, used)) or list(map(_name, cells)) == names:
            continue
        if any(map(str.strip, cells[len(names) :])):
            yield InputError(
                f"{where}: has {len(cells)} cells, and the header {len(names)}; "
                f"a cell that holds {header.separator!r} needs quotes"
            )
            continue
        yield Record(dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")), where)


def _name(cell: str) -> str:
    return cell[:200].strip(' \t\xa0\ufeff"').lower()


TEXT, PARQUET = "text", "parquet"
BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": PARQUET,
}
_KNOWN_KEY = re.compile(rf'[{{,]\s*"({"|".join(sorted(NAMES))}|role)"\s*:', re.IGNORECASE)


def read_records(
    source: Input, texts: Iterator[str], input_format: str, reading: Reading
) -> Iterator[Record | InputError]:
    """Yield each record, or a bad record's error. Raise if the next record cannot be found."""
    if input_format == "csv":
        named = filter(None, (reading.field, reading.prompt_field))
        columns = {part.lower() for name in named for part in (name, name.split(".")[0])}
        return read_csv(source, texts, NAMES | columns)
    return (read_json if input_format == "json" else read_json_lines)(source, texts)


def is_an_export(source: Input, start: bytes, reading: Reading) -> bool:
    if not exports.SIGNS.search(glimpse(start, reading)):
        return False
    with contextlib.closing(read_blocks(source)) as blocks:
        first = next(read_json(source, decode(source, blocks, reading)), None)
    return isinstance(first, Record) and exports.entries_of(first.fields) is not None


def has_known_names(start: bytes, input_format: str, reading: Reading) -> bool:
    text = glimpse(start, reading)
    return bool(_header_names(text) if input_format == "csv" else _KNOWN_KEY.search(text))


def recognise(start: str) -> str | None:
    """Return the format of a text that is most likely a log, or None for any other text."""
    if opening := re.match(r'\s*(\[\s*)?\{(\s*)"', start):
        is_lines = not opening[1] and "\n" not in opening[2]
        return (
            ("jsonl" if is_lines else "json")
            if _KNOWN_KEY.search(start) or exports.SIGNS.search(start)
            else None
        )
    return "csv" if _header_names(start) > 1 else None


def _header_names(start: str) -> int:
    header = find_header(start.splitlines()[:MAX_HEADER_LINE], NAMES)
    return header.num_known if header else 0
