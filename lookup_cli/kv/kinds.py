"""Making a context for a model with recurrent layers, whose states must fit in memory.

llama.cpp sets a state aside for each sequence id, and one more for each of its snapshots.
"""

from dataclasses import replace

from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.offloading import cache_room
from lookup_cli.llama.settings import Engine

MAX_SNAPSHOTS = 7  # By so many tokens a step can be taken back, without feeding any again.
_SHARE_OF_MEMORY = 4  # The states take a quarter of the free memory at most.


def recurrent_context(
    model: GgufModel, engine: Engine, size: int, num_slots: int, most_snapshots: int = MAX_SNAPSHOTS
) -> Context:
    """Where memory is short, snapshots go first, and then slots."""
    trial = Context(model, replace(engine, batch_size=2, ubatch_size=2), 256, 1)
    if not trial.copies_cells:
        return Context(model, engine, size, 1, num_snapshots=most_snapshots)
    trial.decode([0], [0], 0)
    num_states = cache_room() // _SHARE_OF_MEMORY // len(trial.save_state(0))
    del trial
    num_ids = max(2, min(num_slots + 1, num_states))  # The KV store needs one of its own.
    num_snapshots = max(0, min(most_snapshots, num_states // num_ids - 1))
    return Context(model, engine, size, num_ids, num_snapshots=num_snapshots)
