"""llama-cpp-python's own generation loop, which `bench` runs beside ours."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.llama.native import llama
from lookup_cli.llama.placement_settings import layers_of
from lookup_cli.llama.settings import CACHE_TYPES, Engine, Sampling


class PeerAnswer(NamedTuple):
    tokens: list[int]
    num_steps: int
    decode_seconds: float


_SAME_NAMES = ("top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
_SETTINGS = {"temperature": "temp", **{name: name for name in _SAME_NAMES}}


def lacked_flags(sampling: Sampling) -> list[str]:
    """Return the flags of the settings that are in use, and that the peer is not given."""
    entries = Sampling.settings()
    lacked = (name for name in sampling.given if name not in (*_SETTINGS, "seed"))
    return [entries[n].flag for n in lacked if sampling.given[n] != entries[n].usual]


class BindingPeer:
    def __init__(self, path: Path, engine: Engine, size: int, *, prompt_lookup: bool) -> None:
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        with _blaming_the_peer(path):
            self._model = llama.Llama(
                str(path),
                n_ctx=size,
                n_batch=engine.batch_size,
                n_ubatch=engine.ubatch_size,
                n_threads=engine.num_threads,
                n_threads_batch=engine.num_batch_threads,
                n_gpu_layers=layers_of("-ngl", engine.gpu_layers),
                flash_attn=engine.flash_attn != "off",
                type_k=CACHE_TYPES[engine.cache_type_k],
                type_v=CACHE_TYPES[engine.cache_type_v],
                use_mmap=engine.mmap,
                # Its drafting fails past one batch of tokens unless it keeps all logits.
                logits_all=prompt_lookup,
                draft_model=LlamaPromptLookupDecoding() if prompt_lookup else None,
                verbose=False,
            )
        self._path = path
        self._vocabulary = llama.llama_model_get_vocab(self._model.model)
        self._num_steps = 0
        evaluate = self._model.eval

        def counted(tokens: list[int]) -> None:
            self._num_steps += 1
            evaluate(tokens)

        self._model.eval = counted

    def generate(self, prompt: Tokens, max_tokens: int, sampling: SimpleNamespace) -> PeerAnswer:
        """As in our loop, the prompt's last token is the first step."""
        model, tokens = self._model, []
        model.set_seed(sampling.seed & llama.LLAMA_DEFAULT_SEED)
        with _blaming_the_peer(self._path):
            shared = llama.Llama.longest_token_prefix(
                model.input_ids[: model.n_tokens], prompt[:-1]
            )
            model.n_tokens = shared
            model.eval(prompt[shared:-1].tolist())
            self._num_steps, started = 0, time.perf_counter()
            settings = {theirs: getattr(sampling, ours) for ours, theirs in _SETTINGS.items()}
            stream = model.generate(prompt[-1:].tolist(), reset=False, **settings)
            for token in itertools.islice(stream, max_tokens):
                tokens.append(token)
                if llama.llama_vocab_is_eog(self._vocabulary, token):
                    break
        return PeerAnswer(tokens, self._num_steps, time.perf_counter() - started)


@contextmanager
def _blaming_the_peer(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(
            f"{path}: llama-cpp-python's own loop failed ({error}); give --no-peer"
        ) from error
