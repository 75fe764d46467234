"""Each reader of logs, on a file and on one ten times as large."""

import csv
import json
import tempfile
import time
from pathlib import Path

from harness import print_machine, print_markdown

from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading

SIZE = 5000


def write(path: Path, num_records: int, length: int) -> None:
    text = 'A line, with "quotes".\n' * length
    records = [{"prompt": text, "completion": text}] * num_records
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        elif path.suffix == ".json":
            json.dump(records, file, indent=1)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)


def seconds(path: Path) -> float:
    started, corpus = time.perf_counter(), Corpus([Input(path)], Reading(), expects_logs=True)
    shapes = corpus.shapes(None)
    for record in corpus.records(corpus.files[0]):
        shapes.read(record)
    return time.perf_counter() - started


def main() -> None:
    print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".jsonl", ".json", ".csv"):
            path, times = Path(folder, f"log{suffix}"), []
            for shape in ((SIZE, 20), (10 * SIZE, 20), (1, 20 * SIZE), (1, 200 * SIZE)):
                write(path, *shape)
                times.append(min(seconds(path) for _ in range(3)))
            pairs = (times[:2], times[2:])
            rows.append([f"`{suffix}`", *(f"{a:.2f} and {b:.2f} ({b / a:.1f}×)" for a, b in pairs)])
    print_markdown(["log", "5,000 and 50,000 records, s", "one record of 5 and 50 MB, s"], rows)


if __name__ == "__main__":
    main()
