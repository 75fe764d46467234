"""`stats --plot`: acceptance and speed-up against draft length."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookup_base.atomic import replacing
from lookup_base.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Series = Mapping[str, Sequence[Mapping[str, Any]]]

_KINDS = (".png", ".svg", ".pdf")


def check_plot_name(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise UsageError(f"--plot {path}: the name must end in one of {', '.join(_KINDS)}")


def plot_lengths(path: Path, series: Series, cost_name: str) -> None:
    with replacing(path) as file:
        draw_lengths(series, cost_name).savefig(file, format=path.suffix[1:].lower(), dpi=110)


def draw_lengths(series: Series, cost_name: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {"accept": "accepted, % of drafted", "modelled_speedup": f"speed-up at {cost_name}"}
    ticks = sorted({result["n_draft"] for results in series.values() for result in results})
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, results in series.items():
            # With nothing drafted, the acceptance rate is undefined.
            values = [r[key] if r["n_drafted"] or key != "accept" else math.nan for r in results]
            lengths = [result["n_draft"] for result in results]
            axes.plot(lengths, values, "o-", label=name.replace("$", r"\$"))
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(length) for length in ticks])
        axes.set(xlabel="longest draft (--spec-draft-n-max)", title=title)
        axes.grid(alpha=0.3)
    axes.axhline(1, color="grey", linestyle="--", label="plain")
    axes.legend()
    return figure
