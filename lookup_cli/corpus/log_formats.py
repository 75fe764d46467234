"""The file formats that hold records, and how to recognise each from a file's start."""

import re
from collections.abc import Iterator

from lookup_base.errors import InputError
from lookup_cli.corpus.csv_records import MAX_HEADER_LINE, find_header, read_csv
from lookup_cli.corpus.json_records import read_json, read_json_lines
from lookup_cli.corpus.log_shapes import NAMES
from lookup_cli.corpus.records import Record
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import glimpse

TEXT = "text"
BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}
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


def has_known_names(start: bytes, input_format: str, reading: Reading) -> bool:
    text = glimpse(start, reading)
    return bool(_header_names(text) if input_format == "csv" else _KNOWN_KEY.search(text))


def recognise(start: str) -> str | None:
    """Return the format of a text that is most likely a log, or None for any other text."""
    if opening := re.match(r'\s*(\[\s*)?\{(\s*)"', start):
        is_lines = not opening[1] and "\n" not in opening[2]
        return ("jsonl" if is_lines else "json") if _KNOWN_KEY.search(start) else None
    return "csv" if _header_names(start) > 1 else None


def _header_names(start: str) -> int:
    header = find_header(start.splitlines()[:MAX_HEADER_LINE], NAMES)
    return header.num_known if header else 0
