"""Ordinary answers that we ship, so that a first answer's drafts do not start from nothing."""

import gzip
import json
import weakref
from importlib import resources
from typing import TYPE_CHECKING

from cache_formats.tables import Tokens

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

_known: "weakref.WeakKeyDictionary[Tokenizer, Tokens]" = weakref.WeakKeyDictionary()


def common_tokens(tokenizer: "Tokenizer") -> Tokens:
    if tokenizer not in _known:
        packed = resources.files(__package__).joinpath("common_text.json.gz").read_bytes()
        text = "\n".join(json.loads(gzip.decompress(packed)))
        _known[tokenizer] = tokenizer.encode(text.encode(), parse_special=False)
    return _known[tokenizer]
