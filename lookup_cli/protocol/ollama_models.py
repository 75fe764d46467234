"""The part of Ollama's API that a router needs without an engine: lists, and `keep_alive`.

`facts` are those of `models/facts.py`.
"""

import hashlib
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from cache_formats.support.errors import FieldError

Json = dict[str, Any]

VERSION = "0.12.0"  # Clients decide by it which fields to send, so it is that of Ollama's API.
_PRESET = "give a model a name and settings in a --models-preset file"
REFUSED = {
    "/api/pull": "run `lookup models --fetch USER/MODEL` or `ollama pull`, and restart the server",
    "/api/create": _PRESET,
    "/api/copy": _PRESET,
    "/api/delete": "run `lookup models --remove NAME`",
    "/api/push": "upload the GGUF file with `hf upload`",
}
_NEVER = 1 << 33  # Ollama too gives a date centuries ahead.
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_AMOUNT = re.compile(rf"({_NUMBER})(ns|us|µs|ms|s|m|h|$)")


def keep_seconds(given: object) -> float | None:
    """Read `keep_alive`: seconds, or a text such as "1h30m". Anything negative is for ever."""
    if given is None or given == "":
        return None
    if isinstance(given, int | float) and not isinstance(given, bool):
        return given if 0 <= given < _NEVER else math.inf
    if not (isinstance(given, str) and re.fullmatch(f"-?(?:{_AMOUNT.pattern}){{1,7}}", given)):
        raise FieldError("keep_alive", "is neither seconds nor a duration such as 5m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _AMOUNT.findall(given))
    return math.inf if given.startswith("-") and seconds else seconds


def date(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _NEVER), UTC).isoformat().replace("+00:00", "Z")


def unloaded(name: str, path: str) -> Json:
    nothing = {"message": {"role": "assistant", "content": ""}}
    said = nothing if path == "/api/chat" else {"response": ""}
    ending = {"created_at": date(time.time()), "done": True, "done_reason": "unload"}
    return {"model": name, **said, **ending}


def tag(name: str, facts: Json) -> Json:
    """Hashing the weights would take seconds, so the digest is of the name, size and date."""
    size, modified = facts.get("size", 0), facts.get("modified", 0)
    return {
        "name": name,
        "model": name,
        "modified_at": date(modified),
        "size": size,
        "digest": hashlib.sha256(ascii((name, size, modified)).encode()).hexdigest(),
        "details": _details(facts),
        "capabilities": facts.get("capabilities", []),
    }


def running(name: str, facts: Json, meta: Mapping[str, int], expires: float) -> Json:
    state = {"expires_at": date(expires), "context_length": meta["n_ctx"]}
    return tag(name, facts) | state | {"size_vram": meta["size_vram"]}


def shown(facts: Json) -> Json:
    return {
        "modified_at": date(facts.get("modified", 0)),
        "template": facts.get("template", ""),
        "details": _details(facts),
        "model_info": facts.get("header", {}),
        "capabilities": facts.get("capabilities", []),
    }


def _details(facts: Json) -> Json:
    header = facts.get("header", {})
    family, count = header.get("general.architecture", ""), header.get("general.parameter_count", 0)
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": facts.get("quantization") or "unknown",
    }
