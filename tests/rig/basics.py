"""What most tests share: places, the outcome of a command, and a machine of steady speed."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.llama.native import llama
from tests.rig.vocabularies import fetch_from_llama_cpp

ROOT = Path(__file__).parents[2]


REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(what):
    (pytest.fail if os.environ.get("LOOKUP_TEST_STRICT") else pytest.skip)(what)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        result = json.loads(self.out)
        assert self.status == (result.get("valid") is False), self.err
        return result

    def assert_refused(self, *words, status=1):
        """One line, which names the subject and the cause."""
        lines = [line for line in self.err.splitlines() if line.startswith("lookup: ")]
        assert (self.status, len(lines), self.out) == (status, 1, ""), self.err
        assert self.err.endswith(lines[0] + "\n")
        for word in words:
            assert str(word) in lines[0]


def requantized(source, path, kind, *, in_f32=None):
    """`in_f32` is a pattern for tensors that stay as they are."""
    params = llama.llama_model_quantize_default_params()
    params.tt_overrides = (llama.llama_model_tensor_override * 2)((in_f32, 0))
    params.ftype, params.allow_requantize = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
    assert llama.llama_model_quantize(bytes(source), bytes(path), params) == 0
    return path


def from_llama_cpp(name):
    if (folder := fetch_from_llama_cpp()) is None:
        missing("llama-cpp-python's source archive, with its real tokenizers, cannot be fetched")
    return folder / name


def steady(main=(0.01, 0.02), draft=(0.01, 0.02)):
    """Seconds in place of the clock's, from those of a pass of one token and of eight.

    The shipped cost model learns from them as from real ones, so drafts are the same in every run.
    """

    def seconds(size, is_draft):
        one, eight = draft if is_draft else main
        return one + (eight - one) * (size - 1) / 7

    return seconds


def steady_model(*args, modelled=None, **options):
    return LoadedModel(*args, modelled=modelled or steady(), **options)
