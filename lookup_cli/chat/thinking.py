"""How each family of models marks its reasoning."""

from typing import NamedTuple


class Thinking(NamedTuple):
    start: str
    end: str
    lead: str = ""  # What the model writes before its content.
    framing: tuple[str, ...] = ()  # Markers around the content, which are stripped from it.
    # The white space after `start`, before `end` and after it, as one model's template has it.
    spacing: tuple[str, str, str] = ("", "", "")

    def around(self, reasoning: str) -> str:
        """Return reasoning as the model writes it, up to where its content begins."""
        after_start, before_end, after_end = self.spacing
        return f"{self.start}{after_start}{reasoning}{before_end}{self.end}{after_end}{self.lead}"


_NEXT_MESSAGE = "<|end|><|start|>assistant"
THINKINGS = (
    Thinking(
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        "<|channel|>final<|message|>",
        (
            "<|channel|>final",
            "<|channel|>commentary",
            " <|constrain|>json",
            "<|message|>",
            _NEXT_MESSAGE,
        ),
    ),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<ifm|think>", "</ifm|think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        framing=("<|START_TEXT|>", "<|END_TEXT|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Thinking("<think>", "</think>"),
)


def thinking_in(template: str) -> Thinking | None:
    """Return the reasoning markers that a template uses, or None.

    Either marker is enough: some templates only open the reasoning, and some only strip it.
    """
    for thinking in THINKINGS:
        if thinking.start in template or (not thinking.lead and thinking.end in template):
            return thinking
    return None
