"""How each family of models marks reasoning and writes calls, for the grammar and the parser.

In a pattern, `$word` is a blank, `«text»` may be left out, and `~` is up to two line ends.
"""

import re
from collections.abc import Iterable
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


NAME, ARGUMENTS, ID, KEY, VALUE = "$name", "$arguments", "$id", "$key", "$value"
IS_TEXT = "$istext"  # "true" before a string, and else "false".
WORD = r"[\w./:-]{1,128}"


class Notation(NamedTuple):
    """Arguments that are not written as one JSON object."""

    pair: str
    between: str = ""
    # Without quotes, a string runs up to the text that follows it in `pair`.
    quotes: tuple[str, ...] = ()
    nests: bool = False  # Whether lists and objects are in this notation too, and not JSON.


class Syntax(NamedTuple):
    family: str
    call: str
    opening: str = ""
    between: str = "~"
    closing: str = "~"
    notation: Notation | None = None
    content_lead: str = ""  # What the model writes before content, in place of a call.

    def triggers(self, names: Iterable[str]) -> list[str]:
        """Return the strings that mark the start of a tool call."""
        pieces = [piece for piece in parts(self.opening + self.call) if not is_optional(piece)]
        if not pieces[0].startswith("{"):
            return [pieces[0]]
        # The trigger includes the tool's name, or any JSON object would count as a call.
        return [pieces[0] + name + pieces[2] for name in names]

    @property
    def escapes(self) -> bool:
        """Whether a string's line ends and quotes are written with backslashes."""
        return not self.notation or any(len(quote) == 1 for quote in self.notation.quotes)

    @property
    def example(self) -> str:
        text = re.sub("«.*?»", "", self.opening + self.call + self.closing).replace("~", "\n")
        arguments = "..." if self.notation else "{...}"
        return text.replace(NAME, "its name").replace(ARGUMENTS, arguments).strip()


def parts(pattern: str) -> list[str]:
    """`"a~$name"` gives `["a", "«\\n»", "«\\n»", "$name"]`."""
    spelled = pattern.replace("~", "«\n»«\n»")
    return list(filter(None, re.split(r"(\$[a-z]+|«[^»]*»)", spelled)))


def is_optional(part: str) -> bool:
    return part.startswith("«")


def python_string(quote: str) -> str:
    """Return a regex for a quoted string.

    Templates escape nothing, so a quote ends a string only before a comma or a parenthesis.
    """
    return rf"{quote}(?:{quote}*(?:[^{quote},)\\]|\\(?s:.))|[,)])*{quote}+"


def _deepseek_markup(block: str) -> Syntax:
    return Syntax(
        "DeepSeek",
        '<｜DSML｜invoke name="$name">~$arguments</｜DSML｜invoke>',
        opening=f"~<｜DSML｜{block}>~",
        closing=f"~</｜DSML｜{block}>",
        notation=Notation(
            '<｜DSML｜parameter name="$key" string="$istext">$value</｜DSML｜parameter>~'
        ),
    )


HERMES = Syntax("Hermes", '<tool_call>~{"name": "$name", "arguments": $arguments}~</tool_call>')
SYNTAXES = (
    HERMES,
    Syntax(
        "Qwen's XML",
        "<tool_call>~<function=$name>~$arguments</function>~</tool_call>",
        notation=Notation("<parameter=$key>\n$value\n</parameter>~"),
    ),
    Syntax(
        "GLM",
        "<tool_call>$name~$arguments</tool_call>",
        notation=Notation("<arg_key>$key</arg_key>~<arg_value>$value</arg_value>~"),
    ),
    Syntax(
        "Llama 3",
        '{"name": "$name", "parameters": $arguments}',
        opening="«<|python_tag|>»",
        between=";« »",
    ),
    Syntax("Mistral", "[TOOL_CALLS]$name[ARGS]$arguments"),
    Syntax("Mistral", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    Syntax(
        "Mistral",
        '{"name": "$name", "arguments": $arguments, "id": "$id"}',
        opening="[TOOL_CALLS]« »[",
        between=", ",
        closing="]",
    ),
    Syntax(
        "Gemma",
        "<|tool_call>call:$name{$arguments}<tool_call|>",
        notation=Notation("$key:$value", ",", ('<|"|>',), nests=True),
    ),
    Syntax(
        "gpt-oss",
        "«<|channel|>commentary» to=functions.$name«<|channel|>commentary»"
        "« »«<|constrain|>»« »«json»<|message|>$arguments",
        between="<|end|><|start|>assistant",
        content_lead="<|channel|>final<|message|>",
    ),
    Syntax(
        "DeepSeek",
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    Syntax(
        "DeepSeek",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    _deepseek_markup("function_calls"),
    _deepseek_markup("tool_calls"),
    Syntax(
        "LFM2",
        "$name($arguments)",
        opening="<|tool_call_start|>[",
        between=", ",
        closing="]<|tool_call_end|>",
        notation=Notation("$key=$value", ", ", ("'", '"')),
    ),
    Syntax(
        "MiniMax",
        '<invoke name="$name">~$arguments</invoke>',
        opening="<minimax:tool_call>~",
        closing="~</minimax:tool_call>",
        notation=Notation('<parameter name="$key">$value</parameter>~'),
    ),
)
