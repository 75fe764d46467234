"""Records from a table, as spreadsheets save it."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lookup_base.errors import InputError
from lookup_cli.corpus.records import Record
from lookup_cli.corpus.settings import Input
from lookup_cli.corpus.text import MAX_LINE_CHARACTERS, numbered_lines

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
