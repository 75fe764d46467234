"""`stats --plot`: acceptance and speed-up against draft length."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cache_formats.atomic import check_writable, replacing
from cache_formats.errors import UsageError

_KINDS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise UsageError(f"--plot {path}: the name must end in one of {', '.join(_KINDS)}")
    check_writable(path)


def plot_lengths(
    path: Path, series: Mapping[str, Sequence[Mapping[str, Any]]], cost_name: str
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {"accept": "accepted, % of drafted", "modelled_speedup": f"speed-up at {cost_name}"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, results in series.items():
            lengths = [result["n_draft"] for result in results]
            axes.plot(
                lengths, [result[key] for result in results], "o-", label=name.replace("$", r"\$")
            )
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [str(length) for length in lengths])
        axes.set(xlabel="longest draft (--spec-draft-n-max)", title=title)
        axes.grid(alpha=0.3)
    axes.axhline(1, color="grey", linestyle="--", label="plain")
    axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
