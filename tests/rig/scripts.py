"""A drafter that follows a script."""

import numpy as np

from lookup_cli.base.drafts import Draft, Source

PROMPT = np.array([1, *(3 + byte for byte in b"abcabdfeabcabdfe" * 2)], np.int32)


class Scripted:
    """Drafts the right tokens and then wrong ones, as many of each as its script says."""

    def __init__(self, truth, script):
        self.truth, self.script, self.done = truth, script, 0

    def sync(self, tokens):
        self.done = 0

    def propose(self, limits):
        num_right, num_wrong = self.script[self.done % len(self.script)]
        tokens, draft = [*self.truth[self.done :][:num_right], *[200] * num_wrong], Draft(32)
        for token in tokens[: limits.max_depth]:
            draft.add(token, draft.size - 1, Source.CONTEXT)
        return draft

    def commit(self, tokens, rows):
        self.done += len(tokens)
