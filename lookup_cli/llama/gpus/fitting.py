"""Fitting a model to the GPUs' memory, to the same result as llama.cpp's --fit.

The context shrinks first, then experts leave, and only then whole layers.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lookup_cli.llama.gpus.footprint import Footprint
from lookup_cli.llama.gpus.layout import Layout
from lookup_cli.llama.placement_settings import CPU, EXPERTS, in_layer

Measure = Callable[[Layout, int], Footprint]  # For a size of context.

_CELLS = 256  # A context grows by so many.
# What a device leaves of the layer at which it is full, from the most to the least.
_REMAINDERS = ("ffn_(gate|up|down).*", "ffn_(gate|down).*", "ffn_down.*")


class _Layer(NamedTuple):
    device: int | None = None  # None is the CPU.
    elsewhere: str = ""  # A pattern for its tensors that are not on that device,
    overflow: str = CPU  # but on this one.


def fit_context(
    measure: Measure, layout: Layout, least: int, most: int, margins: Sequence[int]
) -> int:
    """Return the largest context within these bounds that the GPUs have room for between them."""

    def surplus(size: int) -> int:
        return sum(
            it.left - margin
            for it, margin in zip(measure(layout, size).gpus, margins, strict=False)
        )

    if least >= most or (at_most := surplus(most)) >= 0:
        return most
    found = measure(layout, least)
    # Several GPUs take whole layers or whole experts, and so cannot be filled to the brim.
    layer = sum(gpu.weights for gpu in found.gpus) // max(1, found.num_layers - 1)
    waste = (
        (len(found.gpus) + 1) * layer // (6 if found.has_experts else 2) if found.gpus[1:] else 0
    )
    if (room := surplus(least) - waste) <= 0:
        return least
    size = least + (most - least) * room // (surplus(least) - at_most)
    return max(least, size - size % _CELLS)


def fit_layers(measure: Measure, layout: Layout, size: int, margins: Sequence[int]) -> Layout:
    """Return a layout in which each GPU keeps its margin free."""
    whole = measure(layout, size)
    names = [gpu.name for gpu in whole.gpus]

    def layout_of(layers: Sequence[_Layer]) -> Layout:
        counts = tuple(sum(it.device == gpu for it in layers) for gpu in range(len(names)))
        overrides = tuple(
            (in_layer(number, it.elsewhere), it.overflow)
            for number, it in enumerate(layers)
            if it.elsewhere
        )
        return replace(layout, num_layers=sum(counts), shares=counts, overrides=overrides)

    def fits(layers: Sequence[_Layer], *gpus: int) -> bool:
        found = measure(layout_of(layers), size).gpus
        return all(found[gpu].left >= margins[gpu] for gpu in gpus if gpu < len(names))

    def fill(layers: list[_Layer], places: Sequence[int], layer: _Layer) -> int:
        """Put `layer` in as many places as its device has room for, and return that count."""

        def filled(count: int) -> list[_Layer]:
            chosen = set(places[:count])
            found = [layer if number in chosen else it for number, it in enumerate(layers)]
            return [*found[:-1], found[-1]._replace(elsewhere="")]  # The output has no experts.

        assert layer.device is not None
        gpu, counts = layer.device, range(1, len(places) + 1)
        count = bisect.bisect(counts, False, key=lambda count: not fits(filled(count), gpu))
        layers[:] = filled(count)
        return count

    if all(gpu.left >= margin for gpu, margin in zip(whole.gpus, margins, strict=False)):
        return layout
    layers, output = [_Layer()] * whole.num_layers, whole.num_layers - 1
    # From the output backwards, the GPUs take layers without their experts.
    last = output
    for gpu in reversed(range(len(names))):
        last -= fill(layers, range(last, -1, -1), _Layer(gpu, EXPERTS if whole.has_experts else ""))
    if last >= 0 or not whole.has_experts:
        return layout_of(layers)
    # All of those fit. So from the first layer on, they take whole layers.
    first = 0
    for gpu in range(len(names)):
        if first == output or gpu > (layers[first].device or 0):
            break
        if (first := first + fill(layers, range(first, output), _Layer(gpu))) == output:
            break
        for remainder in reversed(_REMAINDERS):
            part = _Layer(gpu, remainder, [*names, CPU][gpu + 1])
            if fits(tried := [*layers[:first], part, *layers[first + 1 :]], gpu, gpu + 1):
                layers, first = tried, first + 1
                break
    return layout_of(layers)
