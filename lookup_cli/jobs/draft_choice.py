"""`-md auto`: a draft model from among those on this machine."""

import contextlib
import math
from typing import TYPE_CHECKING

from lookup_base.errors import InputError
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.shards import weights_size
from lookup_cli.models.local import LocalModel, local_models

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

# Of the main model's size, which is about what a step costs on a CPU.
_MAX_SHARE, _BEST_SHARE = 1 / 3, 1 / 15
_HEADS = ("eagle3", "dflash", "dspark")


def find_draft_model(main: "Tokenizer") -> LocalModel | None:
    path = main.model.path
    size = weights_size(path)
    small = [model for model in local_models(path.parent) if model.size <= _MAX_SHARE * size]
    small.sort(key=lambda model: (abs(math.log(model.size / size / _BEST_SHARE)), model.name))
    return next((model for model in small if _can_draft(model, main)), None)


def _can_draft(model: LocalModel, main: "Tokenizer") -> bool:
    with contextlib.suppress(InputError):
        other = open_tokenizer(model.path)
        architecture = other.model.metadata("general.architecture")
        is_for_embeddings = other.model.metadata(f"{architecture}.pooling_type") not in (None, "0")
        is_whole_model = architecture not in _HEADS and not is_for_embeddings
        return is_whole_model and other.vocabulary.fingerprint == main.vocabulary.fingerprint
    return False
