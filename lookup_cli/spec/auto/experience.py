"""What a session's `auto` drafters share: weights, earlier runs, and recycled logits."""

from importlib import resources

import numpy as np

from cache_formats.learned import MAX_HISTORY_TOKENS, History
from cache_formats.tables import BREAK, Tokens
from lookup_cli.spec.auto import recycling
from lookup_cli.spec.auto.draft_probs import DraftModelStats
from lookup_cli.spec.auto.layout import MAX_CANDIDATES, WIDTH, Floats
from lookup_cli.spec.auto.logs import START, Log, extended, new_log, truncate
from lookup_cli.spec.auto.network import NUM_ROWS, TRAINED_ROWS, migrated
from lookup_cli.spec.sources import DraftSources, RecentTexts

# An answer is stored with this many of its prompt's last tokens, so that its first tokens can be
# drafted.
_LEAD_IN = 8
_RECENT_TOKENS, _FREQUENT_SHARE = 8192, 0.005
ONE_BREAK = np.array([BREAK], np.int32)


class Experience:
    def __init__(self, sources: DraftSources) -> None:
        self.spelling = sources.spelling()
        common = sources.common()
        answers = new_log(len(common) + _RECENT_TOKENS)
        answers = extended(answers, np.append(common, ONE_BREAK)) if len(common) else answers
        self.logs = answers, new_log()  # Earlier answers, and earlier prompts.
        self.history_start = int(answers.size[0])
        self.reset(sources)

    def reset(self, sources: DraftSources) -> None:
        """Forget all requests. The common text stays, since indexing it is slow."""
        for log, start in zip(self.logs, (self.history_start, START), strict=True):
            if log.size[0] > start:
                truncate(log, start)
        self.weights = _initial_weights(sources)
        self.expectations = recycling.new_expectations(sources.learned.expected)
        has_block = bool(sources.draft_model and sources.draft_model.max_block)
        self.draft_model_stats = DraftModelStats(has_block=has_block)
        self._recent = RecentTexts()
        self.frequent = _most_frequent(self.logs[0])
        self.remember(sources.learned.history)

    def remember_request(self, text: Tokens, num_prompt: int) -> None:
        """Add a prompt and its answer, less any prefix that a recent request had too."""
        known = min(self._recent.add(text), num_prompt)
        lengths = [[num_prompt - known, len(text) - num_prompt]]
        self.remember(History(text[known:], np.array(lengths, np.int32)))

    def remember(self, history: History) -> None:
        prompts, answers, start = [], [], 0
        for num_prompt, num_answer in history.lengths.tolist():
            middle = start + num_prompt
            prompts += [history.tokens[start:middle], ONE_BREAK]
            answers += [
                history.tokens[max(start, middle - _LEAD_IN) : middle + num_answer],
                ONE_BREAK,
            ]
            start = middle + num_answer
        if answers:
            size = int(self.logs[0].size[0])
            self.logs = _with_more(self.logs[0], answers), _with_more(self.logs[1], prompts)
            # The log's oldest part, with the common text, was dropped.
            if self.logs[0].size[0] < size:
                self.history_start = START
            self.frequent = _most_frequent(self.logs[0])


def _most_frequent(log: Log) -> Tokens:
    latest = log.tokens[: log.size[0]][-_RECENT_TOKENS:]
    tokens, counts = np.unique(latest[latest != BREAK], return_counts=True)
    ranked = np.argsort(-counts, kind="stable")[:MAX_CANDIDATES]
    return tokens[ranked[counts[ranked] >= _FREQUENT_SHARE * _RECENT_TOKENS]]


def _with_more(log: Log, parts: list[Tokens]) -> Log:
    log = extended(log, np.concatenate(parts))
    if log.size[0] > START + 2 * MAX_HISTORY_TOKENS:
        return extended(new_log(), log.tokens[log.size[0] - MAX_HISTORY_TOKENS : log.size[0]])
    return log


def _initial_weights(sources: DraftSources) -> Floats:
    """Return the dynamic cache's weights if they fit the network, or else the shipped weights."""
    if (stored := migrated(sources.learned.weights)) is not None:
        return stored
    weights = np.zeros((NUM_ROWS, WIDTH), np.float32)
    with resources.files(__package__).joinpath("weights.npy").open("rb") as file:
        weights[:TRAINED_ROWS] = np.load(file)
    return weights
