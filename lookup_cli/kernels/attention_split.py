"""How threads share an attention.

A *unit* is a group of tokens with some heads of the KV cache. Units are dealt to *teams* of
threads, and the members of a team divide a unit's cells.
"""

from lookup_cli.kernels.cell_blocks import BLOCK
from lookup_cli.kernels.code import Code
from lookup_cli.kernels.values import Struct, Value

_LARGEST_STEP = 64  # In tokens. A larger batch is a prefill, which is bound by arithmetic.
_ROWS, _ROWS_IN_A_STEP = 128, 512  # Of a unit.
_MIN_TOKENS = 8
_MIN_CELLS = 512  # For a member. Fewer would not repay the team's barriers.
_MAX_SCORES = 1 << 21  # For a thread, where a team can keep it to that.


class Split:
    def __init__(self, code: Code, q: Struct, k: Struct, mask: Struct, num_threads: Value) -> None:
        num_tokens, num_heads, num_cells = q.ne[1], k.ne[2], mask.ne[0]
        self.share = share = q.ne[2] // num_heads  # Query heads for each head of the cache.
        is_step = num_tokens <= _LARGEST_STEP
        # A step is one group, so that it reads the cache once.
        fitting = is_step.choose(code.integer(_ROWS_IN_A_STEP), _ROWS) // share
        self.max_tokens = fitting.at_least(_MIN_TOKENS).at_most(_LARGEST_STEP).at_most(num_tokens)
        rows_a_head = self.max_tokens * share

        largest = (num_cells // _MIN_CELLS).at_least(1).at_most(num_threads)
        num_units = q.ne[3] * num_tokens.divided_up(self.max_tokens) * num_heads
        size = code.variable(
            is_step.choose(largest, (rows_a_head * num_cells).divided_up(_MAX_SCORES))
        )
        with code.loop() as loop:  # Larger teams even out a few units over many threads.
            shares = num_units * size.value
            is_uneven = (shares < 8 * num_threads) & (shares % num_threads).differs(0)
            loop.go_on_if(is_uneven & (size.value < largest))
            size.value *= 2
        self.num_teams = num_threads // size.value.at_most(largest)
        self.team_size = num_threads // self.num_teams

        # A step reads memory fastest with all heads at once, since they lie side by side.
        most = is_step.choose((code.integer(_ROWS) // rows_a_head).at_least(1), 1)
        most = most.at_most(num_heads.divided_up(self.num_teams))
        self.max_heads = num_heads.divided_up(num_heads.divided_up(most))
        self.max_rows = self.max_heads * rows_a_head
        self.max_blocks = num_cells.divided_up(BLOCK).divided_up(self.team_size)
