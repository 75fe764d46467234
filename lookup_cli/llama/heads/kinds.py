"""The kinds of draft head. A new kind needs an entry here, and a runner in `spec/models/heads`.

Its `--spec-type`, its name in repositories and in other engines' settings, and the reading of its
file all follow from the entry.
"""

from typing import NamedTuple


class HeadKind(NamedTuple):
    name: str  # As after "draft-" in `--spec-type`.
    title: str
    runner: str  # "file.Class"
    architecture: str | None  # Of its GGUF. None for layers of the main model's own architecture.
    # Whether it reads the inputs of the main model's `target_layers`, and not its last state.
    reads_layers: bool = False
    marker: str | None = None  # A tensor that tells it from later entries of its architecture.
    family: str | None = None  # Another name that runs it too.
    is_block: bool = False  # Whether one pass guesses several tokens.
    main_architecture: str | None = None  # The only one that it can draft for.

    def runs_as(self, name: str | None) -> bool:
        return name is not None and name in (self.name, self.family)


def _block(name: str, title: str, runner: str, marker: str | None = None) -> HeadKind:
    return HeadKind(name, title, f"blocks.{runner}", "dflash", True, marker, "dflash", True)


HEAD_KINDS = (
    HeadKind("eagle3", "EAGLE-3", "chained.Eagle3Runner", "eagle3", reads_layers=True),
    HeadKind("mtp", "MTP", "chained.MtpRunner", None),
    HeadKind(
        "mtp", "MTP", "assistant.AssistantRunner", "gemma4-assistant", main_architecture="gemma4"
    ),
    _block("dspark", "DSpark", "DSparkRunner", "markov_w1.weight"),
    _block("dflash2", "DFlash2", "DFlash2Runner", "selector_hidden.weight"),
    _block("dflash", "DFlash", "BlockRunner"),
)
TITLES = {kind.name: kind.title for kind in HEAD_KINDS}
# For a regex. A longer name comes before its own beginning.
_NAMES = sorted(TITLES, key=len, reverse=True)
ANY_NAME = "|".join(_NAMES)
# "MTP" within a file's or repository's name is no sign of a head: whole models have such layers.
ANY_NAME_BUT_MTP = "|".join(name for name in _NAMES if name != "mtp")
