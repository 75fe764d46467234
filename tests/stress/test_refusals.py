"""Far past each limit in docs/reference.md, under `ulimit -v`, a command ends with one line."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

ADDRESS_SPACE_KB = 2_000_000
GIGABYTES = 4
# Files that would not fit in memory: each is a start, and then a block that repeats.
ENDLESS = {
    "spaces.gz": (b"", b" "),
    "letters.gz": (b"", b"a"),
    "words.gz": (b"", b"a b "),
    "line.jsonl.gz": (b'{"text": "', b"a b "),
    "ids.tokens.gz": (b"", b"1"),
}
SMALL = {
    "deep.jsonl": "[" * 500_000,
    "deep.json": '{"items": ' * 50_000 + "{}" + "}" * 50_000,
    "deep.gbnf": "root ::= " + "(" * 200_000 + '"a"' + ")" * 200_000,
    "deep.yaml": "a: " + "[" * 400_000,
    "aliases.yaml": "a0: &a0 [1]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)),
    "large.tokens": "1 2 99999999",
    "long.txt": "word " * 1_000_000,
}
COMMANDS = {
    "a token id": "create -f large.tokens -lcs out",
    "a token's digits": "create -f ids.tokens.gz -lcs out",
    "a run of letters": "create -m model -f letters.gz -lcs out",
    "a run of spaces": "create -m model -f spaces.gz -lcs out",
    "a line": "create -m model -f line.jsonl.gz -lcs out",
    "nesting in a log": "stats -m model -f deep.jsonl",
    "nesting in a schema": "generate -m model -p a -jf deep.json",
    "nesting in a grammar": "generate -m model -p a --grammar-file deep.gbnf",
    "a schema's size": "generate -m model -p a -jf words.gz",
    "a prompt file": "generate -m model -f words.gz",
    "a prompt's tokens": "generate -m model -f long.txt",
    "a context": "generate -m model -p a -c 999999999",
    "a context that memory cannot hold": "generate -m model -p a -c 16000000",
    "references": "stats -m model -p a --spec-type auto --reference words.gz",
    "a config's size": "config words.gz",
    "nesting in a config": "config deep.yaml",
    "a config's aliases": "config aliases.yaml",
    "a draft": "generate -m model -p a --spec-draft-n-max 999999999",
    "threads": "generate -m model -p a -t 999999",
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_limit_holds_before_memory_runs_out(command, model_path):
    Path("model").symlink_to(model_path)
    for name in set(command.split()) & set(SMALL):
        Path(name).write_text(SMALL[name])
    for name in set(command.split()) & set(ENDLESS):
        start, block = ENDLESS[name]
        megabyte = gzip.compress(block * (2**20 // len(block)))
        Path(name).write_bytes(gzip.compress(start) + megabyte * 1024 * GIGABYTES)
    limited = ["sh", "-c", f'ulimit -v {ADDRESS_SPACE_KB} && exec "$@"', "sh"]
    program = [sys.executable, "-m", "lookup_cli", *command.split()]
    result = subprocess.run([*limited, *program], capture_output=True, text=True)
    assert result.returncode in (1, 2), result.stderr
    assert result.stderr.splitlines()[-1].startswith("lookup: ")
