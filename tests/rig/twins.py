"""Each kind of kernel on this processor's best instruction set, for emulated_arm.py to compare."""

import numpy as np

from lookup_cli.kernels.ggml import hook
from tests.rig.kernel_cases import multiply
from tests.rig.kernel_rig import PRESENT, Rig


def products(name, rows, inputs, threads):
    return multiply(name, rows, inputs, isa=PRESENT[-1], threads=threads, at_start=threads % 2)


def attention(text, cells, threads):
    return text.by_kernel(np.arange(len(text.queries)), cells, PRESENT[-1], threads)


def delta_rule(before, *inputs):
    """Return the states that the kernel leaves in the cache."""
    rig, (num_heads, size, _) = Rig(PRESENT[-1]), before.shape
    tensor = rig.graph.tensor
    cache = tensor(0, (1, before.size), before)
    rig.claim_states(cache, size)
    gathered = rig.op("get_rows", cache, tensor(26, (1,), np.zeros(1, np.int32)))
    state = rig.op("reshape_4d", gathered, size, size, num_heads, 1)
    rule = rig.op("gated_delta_net", *(tensor(0, it.shape, it) for it in inputs), state, 1)
    new = rig.op("view_1d", rule, before.size, 4 * inputs[2].size)
    copy = rig.op("cpy", new, rig.op("view_1d", cache, before.size, 0))
    assert hook.runs(rule) and hook.runs(copy)
    outputs = rig.graph._back(rule)
    rig.graph._back(gathered)
    state.data, new.data = gathered.data, rule.data + new.view_offs
    return np.append(rig.graph.run(copy, 2), outputs.view(np.float32)[: inputs[2].size])
