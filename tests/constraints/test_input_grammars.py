"""A custom tool's grammar as a pattern."""

import pytest

from cache_formats.support.errors import FieldError
from lookup_cli.constraints.input_grammars import pattern_of
from lookup_cli.constraints.validation import pattern_matches

EDITS = r"""
start: opening change+ "END" LF?  // A comment.
opening: "BEGIN"i LF
change: ("ADD " | "DROP ") name LF line*
    | "MOVE " name " to " name LF -> moved
name: /([^ \n]+)/
line: "+" /(.*)/ LF
%import common.LF
"""
SUMS = """
?start: sum
sum: sum ("+" | "-") term | term
term: NUMBER | "(" sum ")" | "a".."c"~2..3 ["!"]
%import common (NUMBER, WS)
%ignore WS
"""


@pytest.mark.parametrize(
    ("syntax", "definition", "fitting", "others"),
    [
        (
            "lark",
            EDITS,
            ['begin\nADD a\n+"x"\\\n+\nMOVE a to b\nEND', "BEGIN\nDROP é\nEND\n"],
            ["BEGIN\nEND", "BEGIN\nADD a\nx\nEND", "BEGIN\nADD a\nEND."],
        ),
        (
            "lark",
            SUMS,
            ["1", " 1 + ((2.5 - ab!) + (3))\n", "+".join("1" * 500)],
            ["", "1 +", "(1", "1 2", "a", "1. 5"],
        ),
        ("regex", r"^\d{2}|x$", ["12", "x"], ["123", "12x", "ax"]),
    ],
)
def test_the_pattern_allows_what_the_grammar_does(syntax, definition, fitting, others):
    pattern = pattern_of({"syntax": syntax, "definition": definition}, "a")
    assert [text for text in fitting + others if pattern_matches(pattern, text)] == fitting


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("start: a", "a is not defined"),
        ('start: ("a"', "unexpected"),
        ("%import .secrets.KEY", "unexpected"),
        ('start: "(" start ")"', "no text fits"),
        ("start: " + "(" * 5000, "levels"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"',
            "limit",
        ),
    ],
    ids=range(6),
)
def test_a_grammar_that_is_not_read_is_refused(definition, words):
    with pytest.raises(FieldError, match=words):
        pattern_of({"syntax": "lark", "definition": definition}, "a")
