"""The sampling settings that a model's file recommends."""

import contextlib
import logging
from typing import Any

from lookup_base.errors import UsageError
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Sampling

_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
_NOT_OURS = ("sequence", "xtc_probability", "mirostat")


class Recommended:
    def __init__(self, model: GgufModel) -> None:
        self._values: dict[str, Any] = {}
        for name, key in _KEYS.items():
            with contextlib.suppress(ValueError, UsageError):  # It is missing, or out of range.
                given: dict[str, Any] = {
                    name: float(model.metadata(f"general.sampling.{key}") or "")
                }
                self._values[name] = getattr(Sampling(**given), name)
        keys = (f"general.sampling.{key}" for key in _NOT_OURS)
        if lacking := [key for key in keys if (model.metadata(key) or "").strip("0.")]:
            logging.getLogger("lookup").warning(
                f"{model.name} recommends {', '.join(lacking)}, which lookup does not apply."
            )

    def applied_to(self, sampling: Sampling) -> Sampling:
        """Return `sampling` with the model's own value for each setting that is None."""
        return sampling.over(Sampling(**self._values))
