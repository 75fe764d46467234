import json
import os
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow.parquet import write_table

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
CHAT = [{"role": "user", "content": "a b c"}, CALL, {"role": "tool", "content": "d"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": it} for it in ["", " = A title = \n", "a b c d a b c d\n"] * 200],
        [{"messages": [*CHAT, {"role": "assistant", "content": f"a b c {n}"}]} for n in range(3)],
        [{"Prompt": "a b", "Completion": it} for it in ("a b c", None, "b c d")],
        [{"prompt": [5, 6, 7], "completion": [5, 6, 7, 8]}],
    ],
)
def test_rows_count_as_the_same_lines_of_json(lookup, model_path, rows):
    os.mkdir("folder")
    write_table(pyarrow.Table.from_pylist(rows), "folder/a.parquet", row_group_size=100)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = []
    for name in "a.jsonl", "folder/a.parquet", "folder":
        result = lookup("stats", "-m", model_path, "-f", name, "--json").json
        assert lookup("create", "-m", model_path, "-f", name, "-lcs", "a.bin").status == 0
        found.append((result["n_predict"], result["n_accept"], Path("a.bin").read_bytes()))
    assert found[0] == found[1] == found[2] and found[0][0]


def test_without_pyarrow_it_says_what_to_install(lookup, model_path, monkeypatch):
    write_table(pyarrow.table({"text": ["a"]}), "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    lookup("stats", "-m", model_path, "-f", "a.parquet").assert_refused("a.parquet", "pip install")


def test_a_date_that_python_cannot_hold_is_passed_over(lookup, model_path):
    dates = pyarrow.array([2**62], pyarrow.timestamp("ms"))
    write_table(pyarrow.table({"text": ["a b c"], "when": dates}), "a.parquet")
    assert lookup("stats", "-m", model_path, "-f", "a.parquet", "--json").json["n_predict"] == 3
