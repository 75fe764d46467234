"""Text to tokens and back, by llama.cpp's own tokenizer."""

import ctypes
import hashlib
import itertools
import re
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.identity import Vocabulary
from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.base.threads import in_thread
from lookup_cli.llama.gguf_model import GgufModel, file_identity
from lookup_cli.llama.lifetimes import using_models
from lookup_cli.llama.native import llama

if TYPE_CHECKING:
    from lookup_cli.llama.spelling import Spelling

# Some tokenizers recurse once for each character of a run that is all white space, or has none.
MAX_RUN_BYTES = 1 << 20
_STACK_PER_BYTE = 1 << 10
_HARMLESS_RUN = 256  # Fits the smallest stack that a thread gets anywhere.
_SLICE_BYTES, _COMMON_TOKEN_BYTES = 1 << 15, 4
_TOKENS_PER_CUT = 32  # The most that cutting a text in a word or a special token adds to its count.
# llama.cpp decodes these as code points past U+10FFFF, and then aborts.
_PAST_UNICODE = re.compile(rb"(?:\xf4[\x90-\xbf]|[\xf5-\xf7][\x80-\xbf])[\x80-\xbf]{2}")

_ORDINARY = llama.LLAMA_TOKEN_ATTR_NORMAL | llama.LLAMA_TOKEN_ATTR_BYTE
_CONTROL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
_open: "weakref.WeakValueDictionary[object, Tokenizer]" = weakref.WeakValueDictionary()


class Tokenizer:
    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._pieces: dict[int, bytes] = {}
        self.handle = llama.llama_model_get_vocab(model.handle)
        kind = llama.llama_vocab_type(self.handle)
        if kind == llama.LLAMA_VOCAB_TYPE_NONE:
            raise InputError(f"{model.path}: has no tokenizer")
        self.size: int = llama.llama_vocab_n_tokens(self.handle)
        self.merges_bytes = kind in (llama.LLAMA_VOCAB_TYPE_BPE, llama.LLAMA_VOCAB_TYPE_SPM)
        self.bos: int = llama.llama_vocab_bos(self.handle)
        self.eos: int = llama.llama_vocab_eos(self.handle)
        # What the model wants before and after a text: BOS, and for a few, EOS.
        wrapping = self._call(b"", add_special=True, parse_special=False)
        leads = llama.llama_vocab_get_add_bos(self.handle) or kind == llama.LLAMA_VOCAB_TYPE_WPM
        self.opening, self.closing = wrapping[: int(leads)], wrapping[int(leads) :]
        if not model.overrides:  # Those may change how it tokenizes.
            _open[model.identity] = self

    @classmethod
    def open(cls, path: Path) -> "Tokenizer":
        """A model that is open already, with or without its weights, is not read again."""
        return _open.get(file_identity(path)) or cls(GgufModel(path))

    @property
    def function_address(self) -> int | None:
        """The address of `llama_tokenize`, for a library that calls it with `handle`."""
        return ctypes.cast(llama.llama_tokenize, ctypes.c_void_p).value

    def encode(self, text: bytes, *, parse_special: bool = True) -> Tokens:
        """Tokenize `text` alone, without BOS."""
        if not text.isascii():
            text = _PAST_UNICODE.sub("\ufffd".encode(), text)
        run = _longest_run(text)
        if run > MAX_RUN_BYTES:
            raise InputError(
                f"the text has an unbroken run of {run:,} bytes, "
                f"and the limit for tokenizing is {MAX_RUN_BYTES:,}"
            )
        if run <= _HARMLESS_RUN:
            return self._call(text, False, parse_special)
        stack = ((run * _STACK_PER_BYTE >> 20) + 2) << 20
        return in_thread(lambda: self._call(text, False, parse_special), stack)

    def surely_exceeds(self, text: bytes, num_tokens: int) -> bool:
        """Whether a long text has at least `num_tokens`. It stops counting as soon as it knows.

        The tokenizer takes over 100 bytes of memory for each byte of text, so a text that may be
        far too long is counted in slices first. False says only that the text is worth tokenizing.
        """
        if len(text) <= max(_SLICE_BYTES, _COMMON_TOKEN_BYTES * num_tokens):
            return False
        slices = (text[at : at + _SLICE_BYTES] for at in range(0, len(text), _SLICE_BYTES))
        counts = (len(self.encode(part)) - _TOKENS_PER_CUT for part in slices)
        return any(total >= num_tokens for total in itertools.accumulate(counts))

    def encode_whole(self, text: bytes) -> Tokens:
        """Tokenize a document or a raw prompt as llama.cpp's tools do."""
        return np.concatenate([self.opening, self.encode(text), self.closing])

    def encode_inside(self, text: bytes, *, parse_special: bool = True) -> Tokens:
        """Tokenize text that goes on from other text, so that no space is put in front."""
        tokens = self.encode(text, parse_special=parse_special)
        if len(tokens) and b"".join(map(self.piece, tokens.tolist())) != text:
            return self.encode(b"\n" + text, parse_special=parse_special)[len(self.encode(b"\n")) :]
        return tokens

    def encode_around_gap(self, before: bytes, after: bytes) -> Tokens | None:
        """Return a fill-in-the-middle prompt, or None if the model has no FIM tokens."""
        marks = [self.infill_marks[name] for name in ("pre", "suf", "mid")]
        if min(marks) < 0:
            return None
        first, second = (self.encode(text, parse_special=False) for text in (before, after))
        return np.hstack([self.opening, marks[0], first, marks[1], second, marks[2]], dtype="i4")

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._look_up_piece(token)
        return self._pieces[token]

    @using_models()
    def _look_up_piece(self, token: int) -> bytes:
        if not 0 <= token < self.size:
            raise InputError(f"token id {token} is outside the vocabulary of {self.model.path}")
        buffer = ctypes.create_string_buffer(64)
        size = llama.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)
        if size < 0:
            buffer = ctypes.create_string_buffer(-size)
            size = llama.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)
        return buffer.raw[:size]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.piece(int(token)) for token in tokens).decode(errors="replace")

    def ends_generation(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self.handle, token))

    def strips_after(self, token: int) -> bool:
        """Whether this special token swallows the white space that follows it."""
        return bool(self._attributes[token] & llama.LLAMA_TOKEN_ATTR_RSTRIP)

    @cached_property
    @using_models()
    def infill_marks(self) -> dict[str, int]:
        """The tokens for filling in the middle, by llama.cpp's names. One that is missing is -1."""
        names = ("pre", "suf", "mid", "rep", "sep")
        return {name: getattr(llama, f"llama_vocab_fim_{name}")(self.handle) for name in names}

    @cached_property
    @using_models()
    def spelling(self) -> "Spelling":
        from lookup_cli.llama.pieces import read_spelling  # Tokenizing alone needs no compiler.

        return read_spelling(self.handle, self.size)

    @cached_property
    def pieces(self) -> list[bytes]:
        text, starts = self.spelling.text.tobytes(), self.spelling.starts.tolist()
        return [text[start:end] for start, end in itertools.pairwise(starts)]

    @cached_property
    @using_models()
    def end_tokens(self) -> list[int]:
        return [token for token in range(self.size) if self.ends_generation(token)]

    @cached_property
    @using_models()
    def suppressed_tokens(self) -> list[int]:
        """Those that the model's file says must never be picked."""
        size = ctypes.c_int32()
        listed = llama.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(size))
        return [token for token in listed[: size.value] if 0 <= token < self.size] if listed else []

    @cached_property
    def special_tokens(self) -> list[int]:
        """The tokens that are found by their spelling, before the rest is split."""
        return np.flatnonzero(self._attributes & _SPECIAL).tolist()

    @cached_property
    def control_tokens(self) -> list[int]:
        return np.flatnonzero(self._attributes & _CONTROL).tolist()

    @cached_property
    @using_models()
    def vocabulary(self) -> Vocabulary:
        """Special and padding tokens are left out, so a model's fine-tunes share its caches."""
        ordinary = np.flatnonzero(self._attributes & _ORDINARY)
        digest = hashlib.sha256(ordinary.astype("<i4").tobytes())
        spellings = (llama.llama_vocab_get_text(self.handle, token) for token in ordinary.tolist())
        digest.update(b"\0".join(spellings))
        return Vocabulary(self.model.name, digest.hexdigest(), self.size)

    @cached_property
    @using_models()
    def _attributes(self) -> Tokens:
        return np.array([llama.llama_vocab_get_attr(self.handle, t) for t in range(self.size)])

    @using_models()
    def _call(self, text: bytes, add_special: bool, parse_special: bool) -> Tokens:
        size = -(len(text) + 8)
        while size < 0:  # A negative result is the room that it needs.
            tokens = np.empty(-size, np.int32)
            pointer = tokens.ctypes.data_as(llama.llama_token_p)
            size = llama.llama_tokenize(
                self.handle, text, len(text), pointer, len(tokens), add_special, parse_special
            )
        return tokens[:size].copy()


def _longest_run(text: bytes) -> int:
    if len(text) <= _HARMLESS_RUN:
        return len(text)
    # Whatever a tokenizer takes for white space, visible ASCII ends it, and a space ends the rest.
    codes = np.frombuffer(text, np.uint8)
    enders = (codes == ord(" "), (codes > ord(" ")) & (codes < 127))
    longest = [np.diff(np.flatnonzero(ends), prepend=-1, append=len(text)).max() for ends in enders]
    return int(max(longest))
