"""Settings that make a model compute other than its file says. Light enough for `--help`."""

import csv
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting

CHANGES = "Changing the model"
ROPE_SCALINGS = ("none", "linear", "yarn")  # In the order of llama.cpp's numbers.
Value = int | float | bool | str

_change = partial(setting, panel=CHANGES)
_POSITIVE, _FACTOR = (1e-9, 1e12), (-1, 1e6)
_MAX_TEXT = 127  # Bytes of a key or a value, in llama.cpp's structure.
_READERS = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


@dataclass(frozen=True, kw_only=True)
class RopeSettings(Settings):
    """None leaves a value to the model. Most names are those of llama.cpp's parameters."""

    rope_scaling: str | None = _change(
        "--rope-scaling", "How positions are stretched.", choices=ROPE_SCALINGS
    )
    rope_scale: float | None = _change("--rope-scale", "By how much.", bounds=_POSITIVE)
    rope_freq_scale: float | None = _change("--rope-freq-scale", "Its inverse.", bounds=(0, 1e9))
    rope_freq_base: float | None = _change("--rope-freq-base", bounds=(0, 1e15))
    yarn_orig_ctx: int | None = _change(
        "--yarn-orig-ctx", "The context before it was stretched.", bounds=(0, 1 << 24)
    )
    yarn_ext_factor: float | None = _change("--yarn-ext-factor", bounds=_FACTOR)
    yarn_attn_factor: float | None = _change("--yarn-attn-factor", bounds=_FACTOR)
    yarn_beta_slow: float | None = _change("--yarn-beta-slow", bounds=_FACTOR)
    yarn_beta_fast: float | None = _change("--yarn-beta-fast", bounds=_FACTOR)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scale and self.rope_freq_scale:
            raise UsageError(
                "--rope-scale and --rope-freq-scale are each other's inverse; give one"
            )

    def stretched(self, trained: int) -> int:
        """Return the context that a model which was trained on so many tokens can have."""
        scale = self.rope_scale or 1 / (self.rope_freq_scale or 1)
        stretched = round((self.yarn_orig_ctx or trained) * scale)
        return trained if self.rope_scaling == "none" else max(trained, stretched)


@dataclass(frozen=True, kw_only=True)
class ModelChanges(RopeSettings):
    lora: tuple[str, ...] = _change("--lora", "A LoRA adapter in GGUF.", (), metavar="FILE,...")
    lora_scaled: tuple[str, ...] = _change("--lora-scaled", "", (), metavar="FILE:SCALE,...")
    override_kv: tuple[str, ...] = _change(
        "--override-kv",
        "Replace a value in the model's header. TYPE is int, float, bool or str.",
        (),
        metavar="KEY=TYPE:VALUE,...",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.adapters, self.metadata  # Reading them checks them.

    @property
    def adapters(self) -> list[tuple[Path, float]]:
        """Each with its scale."""
        return [
            *((Path(it), 1.0) for it in _items(self.lora)),
            *map(_scaled, _items(self.lora_scaled)),
        ]

    @property
    def metadata(self) -> dict[str, Value]:
        return dict(map(_entry, _items(self.override_kv)))


def _items(lists: Iterable[str]) -> Iterator[str]:
    """As in llama.cpp, quotes keep a comma within an item. So does a file that has this name."""
    for listed in lists:
        yield from (
            [listed] if os.path.exists(listed) or "\n" in listed else next(csv.reader([listed]))
        )


def _scaled(text: str) -> tuple[Path, float]:
    name, _, scale = text.rpartition(":")
    try:
        if name and math.isfinite(float(scale)):
            return Path(name), float(scale)
    except ValueError:
        pass
    raise UsageError(f"--lora-scaled: {text!r:.60} is not FILE:SCALE, such as style.gguf:0.5")


def _entry(text: str) -> tuple[str, Value]:
    key, _, typed = text.partition("=")
    kind, colon, spelled = typed.partition(":")
    if max(len(os.fsencode(part)) for part in (key, spelled)) > _MAX_TEXT:
        raise UsageError(f"--override-kv: a key or a value is past the limit of {_MAX_TEXT} bytes")
    try:
        if key and colon:
            return key, _READERS[kind](spelled)  # type: ignore[operator]
    except (KeyError, ValueError):
        pass
    example = "tokenizer.ggml.add_bos_token=bool:false"
    raise UsageError(f"--override-kv: {text!r:.60} is not KEY=TYPE:VALUE, such as {example}")
