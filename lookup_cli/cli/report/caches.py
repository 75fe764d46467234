"""What `create`, `merge` and `inspect` print."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lookup_cli.cli.report.terminal import in_units, print_table, printable

_FORMAT_NAMES = {"llama": "llama.cpp's format", "mapped": "mapped (.lkc)"}


def print_written(path: Path, facts: Mapping[str, Any]) -> None:
    print(
        f"{printable(str(path))}: {facts['n_ngrams']:,} n-grams "
        f"with {facts['n_entries']:,} entries, "
        f"{in_units(facts['bytes'])}, {_FORMAT_NAMES[facts['format']]}"
    )


def print_inspection(facts: Mapping[str, Any]) -> None:
    named = facts["tokenizer"]
    rows = [
        ("format", _FORMAT_NAMES[facts["format"]]),
        ("tokenizer", f"{named['name']} ({named['fingerprint'][:8]})" if named else "not recorded"),
        ("key lengths", ", ".join(map(str, facts["key_lengths"])) or "none"),
        ("n-grams", f"{facts['n_ngrams']:,}"),
        ("entries", f"{facts['n_entries']:,}"),
        ("total count", f"{facts['total_count']:,}"),
        ("size", in_units(facts["bytes"])),
    ]
    if facts["history_runs"]:
        rows.append(
            ("history", f"{facts['history_tokens']:,} tokens in {facts['history_runs']:,} runs")
        )
    if facts["has_weights"]:
        rows.append(("weights", "learned by auto"))
    if facts.get("checked"):
        rows.append(("check", "passed"))
    print_table(rows)
    if facts.get("top"):
        print("\nCommonest n-grams:")
        print_table([(f"{entry['count']:,}", _spelled(entry)) for entry in facts["top"]], ">")
    if after := facts.get("after"):
        print(f"\nAfter {_spelled(after)}, seen {after['count']:,} times:")
        rows_after = [
            (f"{entry['count']:,}", f"{entry['count'] / after['count']:.1%}", _spelled(entry))
            for entry in after["followers"]
        ]
        print_table(rows_after, ">>")


def _spelled(entry: Mapping[str, Any]) -> str:
    shown = entry["tokens"] if entry["text"] is None else entry["text"]
    return printable(json.dumps(shown, ensure_ascii=False))
