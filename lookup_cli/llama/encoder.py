"""A model that turns a text into a vector, or a query and a text into a score.

Each text has a pass of its own, so that nothing beside it can change its bits.
"""

import ctypes
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import EngineError, InputError
from cache_formats.tables import Tokens
from lookup_cli.llama.context import ThreadPool, float_rows, free_context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.header import Header
from lookup_cli.llama.lifetimes import free_with, using_models
from lookup_cli.llama.native import first_error, llama
from lookup_cli.llama.native_context import HAS_OPENMP, dismiss_workers, new_context
from lookup_cli.llama.settings import DEFAULT_CONTEXT, Engine
from lookup_cli.llama.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

# A decoder's pass also makes logits for all its tokens, a gigabyte for this many.
_DECODERS_PASS = 2048


class Encoder:
    def __init__(self, path: Path, engine: Engine, pooling: str, header: Header) -> None:
        self.gguf, self.pooling = GgufModel(path, engine, pooling=pooling), pooling
        self.tokenizer, handle = Tokenizer(self.gguf), self.gguf.handle
        is_causal = header.numbers("{}.attention.causal") != [0] and not (
            "bert" in header.architecture or llama.llama_model_has_encoder(handle)
        )
        # Only a decoder whose last token has the result can read a text in chunks.
        is_chunked = is_causal and pooling in ("last", "rank")
        usual = _DECODERS_PASS if is_causal and not is_chunked else DEFAULT_CONTEXT
        trained = engine.stretched(self.gguf.trained_context) or usual
        if header.architecture == "bert":  # Its table of positions cannot be stretched.
            trained = self.gguf.trained_context
        self.largest_context = size = min(engine.ctx_size or usual, trained)
        self._chunk = min(engine.ubatch_size, size) if is_chunked else size
        if pooling == "rank" and not header.has_classifier:
            raise InputError(f"{path}: has no classifier, so it cannot rerank")
        self.width: int = llama.llama_model_n_embd_out(handle)
        self._open(replace(engine, batch_size=self._chunk, ubatch_size=self._chunk))
        template = llama.llama_model_chat_template(handle, b"rerank")
        self._template: bytes | None = template if pooling == "rank" else None
        self._segments = None
        has_types = header.number("tokenizer.ggml.token_type_count") > 1
        has_types = has_types and header.has_tensor("token_types.weight")
        if pooling == "rank" and self._is_word_piece and has_types:
            from lookup_cli.llama.segments import Segments  # Importing gguf takes a while.

            self._segments = Segments(path, header)
        if self._segments and not header.has_tensor("cls.weight"):
            logging.getLogger("lookup").warning(
                f"{path.name} lacks BERT's pooler, which llama.cpp's converter drops, so its "
                "scores are not the original's. -hf converts the original whole."
            )
        dismiss_workers()

    def _open(self, engine: Engine) -> None:
        self._context = context = new_context(self.gguf.weights, engine, self.largest_context, 1)
        most = max(engine.num_threads, engine.num_batch_threads)
        pool, kept = None if HAS_OPENMP else ThreadPool(context, most), list[object]([self.gguf])
        free_with(self, free_context, context, kept, pool)
        kept.append(self.gguf.backend.take_cache(context, 0))
        # On our kernels no result depends on the threads, so another model's can have some cores.
        self._yields_up_to = most if self.gguf.backend.isa and not engine.has_chosen_threads else 0

    @property
    def _is_word_piece(self) -> bool:
        return bool(llama.llama_vocab_type(self.tokenizer.handle) == llama.LLAMA_VOCAB_TYPE_WPM)

    def frame(self, query: Tokens | None) -> tuple[Tokens, Tokens]:
        """Return the tokens that go before and after a text, or a text that is ranked."""
        tokenizer, vocabulary = self.tokenizer, self.tokenizer.handle
        if query is None:
            return tokenizer.opening, tokenizer.closing
        if self._template:
            before, _, after = self._template.partition(b"{document}")
            text = tokenizer.decode(query).encode()
            before, after = before.replace(b"{query}", text), after.replace(b"{query}", text)
            return tokenizer.encode(before), tokenizer.encode(after)
        has_mark = llama.llama_vocab_get_add_sep(vocabulary) and not self._is_word_piece
        mark = np.array([llama.llama_vocab_sep(vocabulary)] * has_mark, np.int32)
        return np.concatenate(
            [tokenizer.opening, query, tokenizer.closing, mark]
        ), tokenizer.closing

    @using_models()
    def run(self, tokens: Tokens, num_first: int) -> Vectors:
        """Return one row, or without pooling one for each token. Only one thread may call this.

        `num_first` tokens are of a pair's first text.
        """
        if self._yields_up_to:
            free = min(self.gguf.backend.free_cores.count(), self._yields_up_to)
            llama.llama_set_n_threads(self._context, free, free)
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        for start in range(0, len(tokens), self._chunk):
            chunk = np.ascontiguousarray(tokens[start : start + self._chunk], np.int32)
            batch = llama.llama_batch_get_one(chunk.ctypes.data_as(llama.llama_token_p), len(chunk))
            if self._segments:
                rows = self._segments.rows(chunk, num_first)
                batch.token, batch.embd = None, rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            with self.gguf.reading_weights():
                if (llama.llama_decode if memory else llama.llama_encode)(self._context, batch):
                    raise EngineError(self.gguf.path, f"a pass failed: {first_error()}")
        if self.pooling == "none":
            every = llama.llama_get_embeddings(self._context)
            return float_rows(every, len(tokens), self.width).copy()
        width = 1 if self.pooling == "rank" else self.width
        return float_rows(llama.llama_get_embeddings_seq(self._context, 0), 1, width).copy()
