"""A real model's answers, with the logits that `auto` saw. They outlast a change of features."""

from collections.abc import Sequence
from typing import NamedTuple

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Limits, StepLogits
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.auto.drafter import AutoDrafter
from lookup_cli.spec.auto.layout import Floats
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.settings import DraftFiles, Speculation
from lookup_cli.spec.sources import DraftSources


class Transcript(NamedTuple):
    request: Request
    steps: list[tuple[Tokens, tuple[Tokens, Tokens, Floats]]]  # The tokens, and recycled logits.

    @property
    def prompt(self) -> Tokens:
        return self.request.prompt_tokens


class _Transcriber(AutoDrafter):
    def __init__(self, knowledge: DraftSources, transcript: Transcript) -> None:
        super().__init__(Speculation(), knowledge)
        self._transcript = transcript

    def _update_costs(self, limits: Limits) -> None:
        """Never back off: training needs every position, with all its logits."""
        super()._update_costs(limits)
        self._may_back_off = False

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._committed = tokens
        super().commit(tokens, logits)

    def remember(self, keys: Tokens, expected: Tokens, probs: Floats) -> None:
        self._transcript.steps.append((self._committed, (keys, expected, probs)))
        super().remember(keys, expected, probs)


def transcribe(model: LoadedModel, prompts: Sequence[str], max_tokens: int) -> list[Transcript]:
    """A third of the answers are sampled. A model that can reason does so in half of them."""
    session = Session(model, Speculation(), DraftFiles())
    knowledge, transcripts = open_sources(DraftFiles(), model.tokenizer), []
    for number, text in enumerate(prompts):
        request = Request(
            prompt=[{"role": "user", "content": text}],
            max_tokens=max_tokens,
            sampling=Sampling(temperature=0.8 * (number % 3 == 2), seed=number),
            reasoning=("off", "on")[number % 2] if model.forms.can_reason else "auto",
        )
        transcripts.append(Transcript(model.tokenized(request), []))
        drafters = DrafterPool(lambda: _Transcriber(knowledge, transcripts[-1]))
        session.generate(transcripts[-1].request, drafters=drafters).finish()
    return transcripts
