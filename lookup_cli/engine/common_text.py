"""Ordinary answers that we ship, so that a first answer's drafts do not start from nothing."""

import gzip
import json
import weakref
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.tables import Tokens

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

# llama.cpp takes quadratic time over text that it spells in bytes, and a millisecond for each call.
_AT_ONCE = 16
_known: "weakref.WeakKeyDictionary[Tokenizer, Tokens]" = weakref.WeakKeyDictionary()


def common_tokens(tokenizer: "Tokenizer") -> Tokens:
    if tokenizer not in _known:
        packed = resources.files(__package__).joinpath("common_text.json.gz").read_bytes()
        answers = [f"{answer}\n".encode() for answer in json.loads(gzip.decompress(packed))]
        parts = (b"".join(answers[at : at + _AT_ONCE]) for at in range(0, len(answers), _AT_ONCE))
        _known[tokenizer] = np.concatenate(
            [tokenizer.encode(part, parse_special=False) for part in parts]
        )
    return _known[tokenizer]
