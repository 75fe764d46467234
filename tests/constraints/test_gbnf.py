"""GBNF allows the same tokens as in llama.cpp, whose own sampler is the oracle."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cache_formats.support.errors import InputError
from lookup_cli.constraints.gbnf.automaton import GrammarCompiler
from lookup_cli.constraints.structure import Grammar
from lookup_cli.llama.native import llama
from lookup_cli.llama.sampling import Candidates
from lookup_cli.llama.tokenizer import Tokenizer
from tests.rig.basics import from_llama_cpp
from tests.rig.tiny_models import write_model

GRAMMARS = [
    'root ::= ("a" | "ab") "bc" rest\nrest ::= "(" rest ")" | ""',
    'root ::= [a-z]+ "ing" ws item*\nitem ::= "[" root "]"\nws ::= [ \\t\\n] ws?',
    '# a list\r\nroot ::=\r\n  ( "- " [^\\r\\n\\x0b\\u2028]{1,9} # a line\r\n "\\n" ){ 2 , 3 }\r\n',
    'root ::= "a"{0} "bc"{2}{1,2} "d"+? [] "" | \n "x"{3,} "y"{0,5000}',
    'root ::= [-a\\]^] [a-] [\\[-\\]] [z-aq] [^\\x00-\\U0010FFFEa] "\\"\\\\" "#" [#]',
    'root ::= 9-Rule\n9-Rule ::= "old"\n9-Rule ::= [ぁ-ゟ]{2} "é😀" . .',
    'root ::= "<|im_start|>" [a-z]{1,3} "<|im_"',
    'root ::= "a" root',
    "root ::= <|im_start|> !<[3-30]>* <[4,5]> .{0,4}",
    'root ::= (!<[30]> "x" | <[31-40]> "y" | [a-z]+ "."){1,4} !<|im_start|>* "end"',
]
EXAMPLES = ("arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list")


def walk_beside_llama_cpp(compiler, tokenizer, text, seed, length):
    """Follow random allowed tokens. Return False if llama.cpp refuses the grammar."""
    sampler = llama.llama_sampler_init_grammar(tokenizer.handle, f"{text}\n".encode(), b"root")
    if not sampler:
        return False
    constraint, random = compiler.constraint(Grammar(text, "g")), np.random.default_rng(seed)
    candidates, zeros = Candidates(tokenizer.size), np.zeros(tokenizer.size, np.float32)
    # llama.cpp only guesses whether a token that ends in mid-character can be completed.
    pieces = tokenizer.pieces
    is_judged = np.array(
        [p.decode(errors="ignore").encode() == p and b"\0" not in p for p in pieces]
    )
    for _ in range(length):
        candidates.apply(sampler, zeros)
        theirs, ours = candidates.entries["logit"] == 0, constraint.allowed(zeros)
        assert [pieces[token] for token in np.flatnonzero((theirs != ours) & is_judged)] == []
        for token in {*random.integers(tokenizer.size, size=20).tolist()}:
            assert constraint.num_allowed([token]) == ours[token]
        ours &= theirs & (is_judged | ("!<" not in text))  # It keeps such bytes across `!` too.
        ours[tokenizer.end_tokens] = False
        if not ours.any():
            break
        allowed = np.flatnonzero(ours)
        weights = 1 / (1 + np.arange(len(allowed)))  # Low ids are the short and special tokens.
        token = int(random.choice(allowed, p=weights / weights.sum()))
        constraint.accept(token)
        llama.llama_sampler_accept(sampler, token)
    llama.llama_sampler_free(sampler)
    return True


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


@pytest.mark.parametrize("text", GRAMMARS, ids=range(len(GRAMMARS)))
def test_the_syntaxs_corners(compiler, tokenizer, text):
    assert all(walk_beside_llama_cpp(compiler, tokenizer, text, seed, 12) for seed in range(3))


@pytest.mark.parametrize("name", EXAMPLES)
def test_llama_cpps_own_grammars(compiler, tokenizer, name):
    assert walk_beside_llama_cpp(
        compiler, tokenizer, from_llama_cpp(f"{name}.gbnf").read_text(), 0, 20
    )


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    tokenizer = Tokenizer.open(write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama"))
    return GrammarCompiler(tokenizer), tokenizer


atoms = st.sampled_from(
    ['"a"', '"ab"', '"bc"', '"é"', "[a-c]", "[^b]", '"(" root ")"', "other", "<[100]>", "!<[101]>"]
)
expressions = st.recursive(
    atoms,
    lambda inner: (
        st.builds("{} {}".format, inner, inner)
        | st.builds("({} | {})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{1,3}"]))
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(expressions, expressions, st.integers(0, 9))
def test_random_grammars(bytewise, root, other, seed):
    text = f'root ::= {root}\nother ::= "c" {other} | "b"'
    assume(walk_beside_llama_cpp(*bytewise, text, seed, 4))


@pytest.mark.parametrize(
    "text",
    [
        "root ::= " + " | ".join(f'"a{number}z"' for number in range(30_000)),
        "root ::= r0\n"
        + "".join(f'r{n} ::= r{n + 1} | "b"\n' for n in range(30_000))
        + 'r30000 ::= "a7z"',
        'root ::= "a7z" | "' + "".join(map(chr, range(0x4E00, 0x6000))) + '"',
        "root ::= " + "(" * 100 + '"a7z"' + ")" * 100,
        'root ::= ("a"* "7"*)* "z"',
    ],
    ids=["many choices", "a long chain of rules", "many characters", "deep", "a loop of nothing"],
)
def test_large_grammars(bytewise, text):
    compiler, tokenizer = bytewise
    constraint = compiler.constraint(Grammar(text, "g"))
    for token in [*(3 + byte for byte in b"a7z"), tokenizer.eos]:
        assert constraint.allowed(np.zeros(tokenizer.size))[token]
        constraint.accept(token)


@pytest.mark.parametrize("text", ['root ::= [^x] root | "x"', 'root ::= ([^.]+ "."?)+ root?'])
def test_a_long_text_adds_no_states(bytewise, text):
    constraint = bytewise[0].constraint(Grammar(text, "g"))
    for _ in range(5000):
        constraint.accept(3 + ord("a"))
    assert len(constraint._automaton._kernels) < 50


def test_forgetting_states_changes_nothing(bytewise, monkeypatch):
    monkeypatch.setattr("lookup_cli.constraints.gbnf.automaton._MAX_CACHED_ITEMS", 0)
    assert walk_beside_llama_cpp(*bytewise, GRAMMARS[1], 0, 30)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= "a"\nnext ::= "\\q"', "line 2.*unknown escape"),
        ('root ::= ("a"', "expected `\\)`"),
        ('root ::= "a")', "expected a rule"),
        ('root ::= "a"{3,2}', "least count"),
        ('root ::= "a"{2001}', "limit of 2000"),
        ('root ::= "a"{x}', "repetition"),
        ("root ::= <no token>", "not one token"),
        ('root ::= other "z"\nother ::= "a"? root | "a"', "left recursion"),
        ('root ::= "a"{0,2000} ' + '"a"{0,2000} ' * 130, "limit of 500,000 symbols"),
        ("root = 1", "expected a rule"),
        ("", "no rule 'root'"),
    ],
)
def test_mistakes_are_named(bytewise, text, cause):
    with pytest.raises(InputError, match=f"^g: .*{cause}"):
        bytewise[0].constraint(Grammar(text, "g"))
