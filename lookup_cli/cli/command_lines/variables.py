"""llama.cpp's LLAMA_ARG_ variables, as the flags that they stand for."""

from collections.abc import Mapping

from cache_formats.support.errors import UsageError

PREFIX = "LLAMA_ARG_"
SWITCH_WORDS = {
    **dict.fromkeys(("on", "enabled", "true", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}
# Any other variable is spelled as its flag.
_FLAGS = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "STATIC_PATH": "--path",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
}


def flag_for(variable: str) -> str:
    name = variable.removeprefix(PREFIX)
    return _FLAGS.get(name) or f"--{name.lower().replace('_', '-')}"


def words_for(variable: str, value: str, num_values: Mapping[str, int]) -> list[str] | None:
    """Return the variable as words of a command line, or None if it stands for no known flag."""
    name = variable.removeprefix(PREFIX)
    is_negated, name = name.startswith("NO_"), name.removeprefix("NO_")
    flag = flag_for(name)
    pair = flag, f"--no-{flag[2:]}"
    if num_values.get(flag) and not is_negated:
        return [f"{flag}={value}"]
    if 0 not in map(num_values.get, pair):
        return None
    if (word := SWITCH_WORDS.get(value.strip().lower())) not in ("on", "off"):
        raise UsageError(f"{variable}: {value!r:.60} is neither 1 nor 0")
    if word == "off" and is_negated:
        return []
    return [it for it in [pair[is_negated or word == "off"]] if it in num_values]
