"""A GBNF grammar as a deterministic automaton over bytes, whose states are made when first needed.

llama.cpp keeps a list of parser stacks, which an ambiguous grammar multiplies without bound. Here
the stacks are shared, as in a GLR parser. An *item* is a position in a rule and a *stack set*: all
the stacks that can lie under that position, as a set of the items to return to. A call at the end
of a rule pushes nothing, so repetitions and right recursion come back to states that exist.

llguidance would not do for GBNF. Its greedy lexer refuses "abc" after `("a" | "ab") "bc"`, and
without the lexer its Earley rows grow with the text, so that long answers fail.
"""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import InputError
from lookup_cli.base.limits import check_time
from lookup_cli.constraints.gbnf.parser import Rules, TokenRule, parse_gbnf
from lookup_cli.constraints.structure import Grammar
from lookup_cli.llama.tokenizer import Tokenizer

Item = tuple[int, int]  # A position, and the number of a stack set.
States = NDArray[np.int32]

DEAD = 0
MAX_STACK_ITEMS = 1_000_000
_MAX_CACHED_ITEMS = 1_000_000
_END, _ACCEPT = 0, 1  # Positions: the end of any rule, and the end of the whole text.


class Automaton:
    def __init__(self, rules: Rules, where: str) -> None:
        self._where, self._terminals = where, rules.terminals
        # Each position's symbol and the position after it. Equal ends of rules share positions.
        self._symbols, self._nexts = [0, 0], [_END, _END]
        positions: dict[tuple[int, int], int] = {}
        self._alternatives = [
            [self._position_of(symbols, positions) for symbols in rule]
            for rule in rules.alternatives
        ]
        self._is_nullable = _nullable_rules(rules)
        self._firsts: dict[int, list[int]] = {}
        self._ranks = self._rank_rules()
        self._find_byte_classes()
        self._stack_sets: list[frozenset[Item]] = []
        self._stack_numbers: dict[frozenset[Item], int] = {}
        self._num_stack_items = 0
        bottom = self._stack_set(frozenset([(_ACCEPT, 0)]))
        self._clear_states()
        self.start = self._state(frozenset((first, bottom) for first in self._alternatives[0]))

    def after_bytes(self, state: int, text: bytes) -> int:
        for byte in text:
            self._expand(state)
            state = int(self._table[state, self._class_of[byte]])
        return state

    def after_one_byte(self, states: States, next_bytes: NDArray[np.uint8]) -> States:
        """Advance many states at once, each by its own byte."""
        for state in np.unique(states[~self._is_expanded[states]]).tolist():
            self._expand(state)
        following: States = self._table[states, self._class_of[next_bytes]]
        return following

    def after_token(self, state: int, token: int, as_text: int) -> int:
        """Return the state after the token rules that match, joined with the state `as_text`."""
        self._expand(state)
        moves = self._token_moves.get(state, ())
        items = [item for rule, after in moves if rule.matches(token) for item in after]
        return self._state(self._kernels[as_text].union(items)) if items else as_text

    def token_rules(self, state: int) -> list[TokenRule]:
        self._expand(state)
        return [rule for rule, _ in self._token_moves.get(state, ())]

    def is_complete(self, state: int) -> bool:
        self._expand(state)
        return state in self._complete

    def trimmed(self, state: int) -> int:
        """Forget all other states if they take much memory. Return this state's new number."""
        if self._num_cached_items <= _MAX_CACHED_ITEMS:
            return state
        kernel = self._kernels[state]
        self._clear_states()
        return self._state(kernel)

    def _clear_states(self) -> None:
        self._kernels: list[frozenset[Item]] = []  # Each state's items, before any call or return.
        self._state_numbers: dict[frozenset[Item], int] = {}
        self._table = np.zeros((64, self._num_classes), np.int32)
        self._is_expanded = np.zeros(64, bool)
        self._token_moves: dict[int, list[tuple[TokenRule, list[Item]]]] = {}
        self._complete: set[int] = set()
        self._num_cached_items = 0
        self._state(frozenset())  # DEAD.

    def _state(self, kernel: frozenset[Item]) -> int:
        state = self._state_numbers.setdefault(kernel, len(self._kernels))
        if state == len(self._kernels):
            self._kernels.append(kernel)
            self._num_cached_items += len(kernel) + 8
            if state == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
                self._is_expanded = np.append(self._is_expanded, np.zeros_like(self._is_expanded))
        return state

    def _expand(self, state: int) -> None:
        """Find the state that each byte leads to, unless that has been done."""
        if self._is_expanded[state]:
            return
        reached = self._after_returns(self._kernels[state])
        if reached.pop(_ACCEPT, None):
            self._complete.add(state)
        moves: dict[int, list[Item]] = defaultdict(list)
        for position, stacks in self._after_calls(reached).items():
            moves[~self._symbols[position]].append((self._nexts[position], self._union(stacks)))
        matching: dict[int, tuple[int, ...]] = {}  # The terminals that hold each class of bytes.
        for number, after in moves.items():
            if isinstance(terminal := self._terminals[number], TokenRule):
                self._token_moves.setdefault(state, []).append((terminal, after))
            for byte_class in self._classes_in[number]:
                matching[byte_class] = (*matching.get(byte_class, ()), number)
        targets: dict[tuple[int, ...], int] = {}
        for byte_class, numbers in matching.items():
            if numbers not in targets:
                check_time()
                targets[numbers] = self._state(frozenset().union(*map(moves.__getitem__, numbers)))
            self._table[state, byte_class] = targets[numbers]
        self._is_expanded[state] = True

    def _after_returns(self, kernel: frozenset[Item]) -> dict[int, set[int]]:
        """Return the stack sets at each position that is reached by ending or skipping rules."""
        reached: dict[int, set[int]] = defaultdict(set)
        waiting = list(kernel)
        while waiting:
            position, stacks = waiting.pop()
            if stacks in reached[position]:
                continue
            reached[position].add(stacks)
            if position == _END:
                check_time()
                waiting += self._stack_sets[stacks]
            elif position != _ACCEPT and self._can_skip(position):
                waiting.append((self._nexts[position], stacks))
        reached.pop(_END, None)
        return reached

    def _after_calls(self, reached: dict[int, set[int]]) -> dict[int, set[int]]:
        """Enter the rules that come next, and return the stack sets at each terminal.

        Callers go before the rules that they call, so each rule is entered once for all of them.
        """
        at_terminals: dict[int, set[int]] = defaultdict(set)
        returns: dict[int, set[Item]] = {}
        due: list[tuple[int, int]] = []

        def visit(positions: Iterable[int], stacks: int) -> None:
            check_time()
            for position in positions:
                if (rule := self._symbols[position]) < 0:
                    at_terminals[position].add(stacks)
                    continue
                if rule not in returns:
                    returns[rule] = set()
                    heapq.heappush(due, (self._ranks[rule], rule))
                returns[rule].add((self._nexts[position], stacks))

        for position, stack_sets in reached.items():
            is_tail_call = self._is_tail_call(position)
            firsts = self._firsts_of(self._symbols[position]) if is_tail_call else [position]
            visit(firsts, self._union(stack_sets))
        while due:
            _, rule = heapq.heappop(due)
            visit(self._firsts_of(rule), self._stack_set(frozenset(returns[rule])))
        return at_terminals

    def _firsts_of(self, rule: int) -> list[int]:
        """Return the terminals and calls that the rule can begin with, through its tail calls."""
        if rule not in self._firsts:
            check_time()
            firsts, seen, waiting = [], {_END}, list(self._alternatives[rule])
            while waiting:
                if (position := waiting.pop()) in seen:
                    continue
                seen.add(position)
                if self._is_tail_call(position):
                    waiting += self._alternatives[self._symbols[position]]
                else:
                    firsts.append(position)
                    waiting += [self._nexts[position]] if self._can_skip(position) else []
            self._firsts[rule] = firsts
        return self._firsts[rule]

    def _is_tail_call(self, position: int) -> bool:
        return self._symbols[position] >= 0 and self._nexts[position] == _END

    def _can_skip(self, position: int) -> bool:
        return self._symbols[position] >= 0 and self._is_nullable[self._symbols[position]]

    def _union(self, numbers: set[int]) -> int:
        if len(numbers) == 1:
            return next(iter(numbers))
        check_time()
        return self._stack_set(frozenset().union(*(self._stack_sets[n] for n in numbers)))

    def _stack_set(self, items: frozenset[Item]) -> int:
        number = self._stack_numbers.setdefault(items, len(self._stack_sets))
        if number == len(self._stack_sets):
            self._stack_sets.append(items)
            self._num_stack_items += len(items)
            if self._num_stack_items > MAX_STACK_ITEMS:
                limit = f"the limit of {MAX_STACK_ITEMS:,} items on its stacks"
                raise InputError(f"{self._where}: is past {limit}; make it less ambiguous")
        return number

    def _position_of(self, symbols: list[int], known: dict[tuple[int, int], int]) -> int:
        position = _END
        for symbol in reversed(symbols):
            after, position = position, known.setdefault((symbol, position), len(self._symbols))
            if position == len(self._symbols):
                self._symbols.append(symbol)
                self._nexts.append(after)
        return position

    def _rank_rules(self) -> dict[int, int]:
        """Order the rules that are pushed, so that each comes before those that it begins with."""
        calls = zip(self._symbols, self._nexts, strict=True)
        pushed = {symbol for symbol, after in calls if symbol >= 0 and after != _END}
        begins_with = {
            rule: [symbol for at in self._firsts_of(rule) if (symbol := self._symbols[at]) >= 0]
            for rule in pushed
        }
        try:
            order = graphlib.TopologicalSorter(begins_with).static_order()
            return {rule: -place for place, rule in enumerate(order)}
        except graphlib.CycleError:
            cause = "has left recursion, in which a rule begins with itself"
            raise InputError(f"{self._where}: is not a valid grammar: {cause}") from None

    def _find_byte_classes(self) -> None:
        """Bytes that no terminal tells apart share a column of the table."""
        holds = np.zeros((len(self._terminals) + 1, 256), bool)
        for number, terminal in enumerate(self._terminals):
            holds[number, list(terminal) if isinstance(terminal, frozenset) else []] = True
        columns: dict[bytes, int] = {}
        self._class_of = np.array([columns.setdefault(c.tobytes(), len(columns)) for c in holds.T])
        self._num_classes = len(columns)
        self._classes_in = [set(self._class_of[row].tolist()) for row in holds]


def _nullable_rules(rules: Rules) -> list[bool]:
    """Tell for each rule whether it can match the empty text."""
    choices = [(rule, symbols) for rule, own in enumerate(rules.alternatives) for symbols in own]
    num_unknown = [len(symbols) for _, symbols in choices]
    used_by = defaultdict(list)
    for number, (_, symbols) in enumerate(choices):
        for symbol in symbols if min(symbols, default=0) >= 0 else ():
            used_by[symbol].append(number)
    is_nullable = [False] * len(rules.alternatives)
    found = [rule for rule, symbols in choices if not symbols]
    for rule in found:
        if not is_nullable[rule]:
            is_nullable[rule] = True
            for number in used_by[rule]:
                num_unknown[number] -= 1
                found += [] if num_unknown[number] else [choices[number][0]]
    return is_nullable


Mask = NDArray[np.bool_]


class GrammarCompiler:
    """It lays the vocabulary out in columns, so that all tokens advance by one byte at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        lengths = np.array([len(piece) for piece in tokenizer.pieces])
        self._longest_first = order = np.argsort(-lengths, kind="stable")[
            : np.count_nonzero(lengths)
        ]
        spellings = np.frombuffer(b"".join(tokenizer.pieces), np.uint8)
        starts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
        self._columns = [spellings[starts[lengths > at] + at] for at in range(lengths[0] + 1)]

    def constraint(self, grammar: Grammar) -> "GrammarConstraint":
        return GrammarConstraint(grammar, self)

    def text_mask(self, automaton: Automaton, state: int) -> Mask:
        """Tell for each token whether its text can follow in `state`."""
        mask, order = np.zeros(self.tokenizer.size, bool), self._longest_first
        alive, states = np.arange(len(order)), np.full(len(order), state, np.int32)
        for column in self._columns:
            num_longer = np.searchsorted(alive, len(column))
            mask[order[alive[num_longer:]]] = True
            if not num_longer:
                break
            alive = alive[:num_longer]
            states = automaton.after_one_byte(states[:num_longer], column[alive])
            alive, states = alive[states != DEAD], states[states != DEAD]
        return mask


class GrammarConstraint:
    """A token that a token rule names never matches as text. An end token needs a complete text."""

    def __init__(self, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self.where, self._compiler, self._tokenizer = grammar.where, compiler, compiler.tokenizer
        rules = parse_gbnf(grammar, self._tokenizer)
        self._automaton = Automaton(rules, self.where)
        self._state = self._automaton.start
        self._is_named = np.zeros(self._tokenizer.size, bool)
        for terminal in rules.terminals:
            for first, last in terminal.ids if isinstance(terminal, TokenRule) else ():
                self._is_named[first : last + 1] = True

    def num_allowed(self, tokens: Sequence[int]) -> int:
        state = self._state
        for count, token in enumerate(tokens):
            if self._tokenizer.ends_generation(token):
                return count + self._automaton.is_complete(state)
            if (state := self._after(state, token)) == DEAD:
                return count
        return len(tokens)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """A grammar fixes text, but not how the model splits it into tokens."""
        return []

    def allowed(self, logits: NDArray[np.float32]) -> Mask:
        mask = self._compiler.text_mask(self._automaton, self._state) & ~self._is_named
        for rule in self._automaton.token_rules(self._state):
            check_time()
            is_listed = np.zeros_like(mask)
            for first, last in rule.ids:
                is_listed[first : last + 1] = True
            mask |= is_listed != rule.is_negated
        mask[self._tokenizer.end_tokens] = self._automaton.is_complete(self._state)
        return mask

    def accept(self, token: int) -> None:
        self._state = self._automaton.trimmed(self._after(self._state, token))

    def _after(self, state: int, token: int) -> int:
        piece = b"" if self._is_named[token] else self._tokenizer.pieces[token]
        as_text = self._automaton.after_bytes(state, piece) if piece else DEAD
        return self._automaton.after_token(state, token, as_text)
