"""The settings of a request that are flags too, beside those of `Sampling`."""

from dataclasses import dataclass

from lookup_cli.base.settings import Settings, setting
from lookup_cli.llama.settings import MAX_CONTEXT, SWITCH


@dataclass(frozen=True, kw_only=True, eq=False)
class AnswerSettings(Settings):
    PANEL = "Answer"

    max_tokens: int = setting(
        "-n --predict --n-predict", "Most tokens to generate. -1 is no limit.", -1
    )
    reasoning: str = setting(
        "--reasoning -rea",
        "Whether the model reasons first. auto leaves it to the chat template.",
        "auto",
        choices=SWITCH,
    )
    reasoning_budget: int = setting(
        "--reasoning-budget",
        "Most tokens of reasoning. -1 is no limit.",
        -1,
        bounds=(-1, MAX_CONTEXT),
    )
    reasoning_budget_message: str = setting(
        "--reasoning-budget-message", "Text that ends reasoning which has used up that budget.", ""
    )
