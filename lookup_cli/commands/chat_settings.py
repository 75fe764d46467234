"""`/set`: the settings that a chat can change between turns, by the names of their flags."""

from dataclasses import replace
from typing import Any

from lookup_base.errors import UsageError
from lookup_cli.engine.request import Request
from lookup_cli.llama.settings import DEFAULT_SAMPLING

_OF_SAMPLING = {
    "temp" if name == "temperature" else name.replace("_", "-"): name
    for name, default in DEFAULT_SAMPLING._asdict().items()
    if not isinstance(default, bool)
}
_OF_REQUEST = {"n": "max_tokens", "reasoning": "reasoning", "reasoning-budget": "reasoning_budget"}
SETTINGS = (*_OF_SAMPLING, *_OF_REQUEST)
_ALIASES = {"temperature": "temp", "s": "seed", "predict": "n", "n-predict": "n", "max-tokens": "n"}


def settings_of(request: Request) -> dict[str, Any]:
    return {
        name: getattr(request.sampling.values, field) for name, field in _OF_SAMPLING.items()
    } | {name: getattr(request, field) for name, field in _OF_REQUEST.items()}


def with_setting(request: Request, assignment: str) -> Request:
    words = assignment.replace("=", " ").split()
    if len(words) != 2:
        raise UsageError("/set: write it as /set NAME VALUE, or alone to see the settings")
    name, text = words[0].lstrip("-").lower().replace("_", "-"), words[1]
    if (name := _ALIASES.get(name, name)) not in SETTINGS:
        raise UsageError(f"/set: {words[0]!r} is not one of {', '.join(SETTINGS)}")
    now = settings_of(request)[name]
    kind = next(kind for kind in (str, float, int) if isinstance(now, kind))
    try:
        value: Any = kind(text.lower())
    except ValueError:
        wanted = "a number" if kind is float else "a whole number"
        raise UsageError(f"/set {name}: {text!r} is not {wanted}") from None
    if name in _OF_REQUEST:
        return replace(request, **{_OF_REQUEST[name]: value})
    return replace(request, sampling=replace(request.sampling, **{_OF_SAMPLING[name]: value}))
