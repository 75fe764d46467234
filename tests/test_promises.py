"""What users' scripts and files rely on. Add to tests/promised; never change or remove."""

import dataclasses
import inspect
import json
from pathlib import Path

import oracle
import pytest
import typer
from prompts import REPETITIVE

from cache_formats.cache import Cache
from lookup_cli import api
from lookup_cli.commands.main import make_app

PROMISED = Path(__file__).parent / "promised"
SURFACE = json.loads((PROMISED / "surface.json").read_text())


def flags():
    commands = typer.main.get_group(make_app()).commands
    return {
        name: [
            flag
            for param in command.params
            for flag in (*param.opts, *param.secondary_opts)
            if flag[0] == "-"
        ]
        for name, command in commands.items()
    }


def signatures():
    found = {}
    for name in api.__all__:
        value = getattr(api, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            found[name] = []
            continue
        found[name] = [p for p in inspect.signature(value).parameters if p[0] != "_"]
        if (
            inspect.isclass(value)
            and not dataclasses.is_dataclass(value)
            and not issubclass(value, tuple)
        ):
            methods = inspect.getmembers(value, inspect.isroutine)
            found |= {
                f"{name}.{n}": list(inspect.signature(m).parameters)
                for n, m in methods
                if n[0] != "_"
            }
    return found


def json_keys(lookup, model_path):
    text = ("-m", model_path, "-p", REPETITIVE)
    lines = {
        "create": (*text, "-lcs", "a.lkc"),
        "merge": ("a.lkc", "b.bin"),
        "inspect": ("a.lkc",),
        "tokenize": (*text, "-o", "a.npy"),
        "stats": text,
        "generate": (*text, "-n", 2),
        "bench": (*text, "-n", 2, "--no-peer", "--no-chat"),
        "config": ('{"method": "ngram", "num_speculative_tokens": 5}',),
    }
    return {command: list(lookup(command, *line, "--json").json) for command, line in lines.items()}


def test_nothing_promised_is_gone(lookup, model_path):
    present = {"flags": flags(), "api": signatures(), "json": json_keys(lookup, model_path)}
    for kind, promised in SURFACE.items():
        for owner, names in promised.items():
            assert set(names) <= set(present[kind][owner]), (kind, owner)


@pytest.mark.parametrize(("name", "source"), [("static-1", "static"), ("dynamic-1", "history")])
def test_stored_files_open_whole(lookup, model_path, name, source):
    path = PROMISED / f"{name}.lkc"
    assert lookup("inspect", path, "-m", model_path, "--check").status == 0
    assert oracle.read_any(path) == oracle.read_llama(PROMISED / f"{name}.bin")
    assert bool(Cache(path).memory.weights) == (source == "history")
    flags = ("-f", PROMISED / f"{name}.tokens", "-lcs" if source == "static" else "-lcd", path)
    spec_type = "ngram-cache" if source == "static" else "auto"
    assert (
        lookup("stats", *flags, "--spec-type", spec_type, "--json").json["sources"][source][
            "n_accept"
        ]
        > 10
    )
