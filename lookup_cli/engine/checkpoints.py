"""Where in a prompt a recurrent state is saved. It cannot go back, so reuse ends at such places."""

from collections.abc import Sequence

import numpy as np

from cache_formats.tables import Tokens

_TURN_OPENING = 16  # Tokens that open an answer and its reasoning, at most.
_INTERVAL = 2048
_LEAST_GAP = 16  # Each checkpoint ends a chunk, and so costs a pass over the weights.


def checkpoints_in(
    prompt: Tokens, num_restored: int, num_shared: int, end_tokens: Sequence[int]
) -> list[int]:
    """Return the places after `num_restored` where another prompt is likely to part from this one.

    Those are where this one has parted from an earlier text, which it shares for `num_shared`
    tokens; the end of the first turn, which is the system prompt; and the ends of the last two.
    """
    turns = (np.flatnonzero(np.isin(prompt[:-1], end_tokens)) + 1).tolist()
    # The next turn's prompt may differ in this one's last tokens, as when it drops the reasoning.
    opening = len(prompt) - 1 - _TURN_OPENING
    last = turns[-1] if turns and turns[-1] >= opening - _TURN_OPENING else opening
    wanted = [last, num_shared, *turns[:1], *turns[-2:], *range(_INTERVAL, len(prompt), _INTERVAL)]
    chosen = [num_restored]
    for place in wanted:
        if num_restored < place < len(prompt) and all(
            abs(place - at) >= _LEAST_GAP for at in chosen
        ):
            chosen.append(place)
    return chosen[1:]
