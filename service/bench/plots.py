"""Pictures of benchmark reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AHEAD, BEHIND = "#2563b8", "#c2571a"


@contextmanager
def figure(path: Path | None) -> Iterator["Figure | None"]:
    """A figure that is saved at the end. What would stop that is found first, before minutes of measuring."""
    if path is None:
        yield None
        return
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but needs a .png, .svg or .pdf file in a folder that exists.")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib") from error
    yield (drawn := Figure(layout="constrained"))
    drawn.savefig(path, dpi=120)


def _bars(axes: "Axes", names: list[str], values: list[float], labels: list[str], title: str, **style: Any) -> None:
    axes.bar_label(axes.barh(names, values, height=0.62, **style), labels, padding=4, fontsize=9)
    axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _ratios(axes: "Axes", names: list[str], ratios: list[float], labels: list[str], peer: str, **style: Any) -> None:
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    _bars(axes, names, ratios, labels, f"times the speed of {peer}", color=colours, **style)
    axes.axvline(1, color="#555555", linewidth=1, linestyle=":")


def draw_kernels(figure: "Figure", report: dict[str, Any]) -> None:
    results = report["results"]
    names = [f"{result['kernel']}: {result['case']}" for result in results]
    shares, ratios = ([result[name] for result in results] for name in ("ceiling_share", "torch_ratio"))
    figure.set_size_inches(11, 1.2 + 0.28 * len(results))
    figure.suptitle(f"{report['backend']} kernels on {report['device']}")
    left, right = figure.subplots(1, 2, sharey=True)
    _bars(left, names, shares, [f"{share:.0%}" for share in shares], "share of the ceiling", color=AHEAD)
    _ratios(right, names, ratios, [f"{ratio:.2f}" for ratio in ratios], "torch")


def draw_serving(figure: "Figure", report: dict[str, Any]) -> None:
    """Ratios to the peer with their spread or, with no peer, our own rates."""
    results = report["results"]
    compared = [result for result in results if result["peer"]]
    figure.set_size_inches(9, 1.2 + 0.42 * len(compared or results))
    figure.suptitle(f"latentserve on {report['device']}, {report['threads']} threads")
    names, axes = [result["description"] for result in compared or results], figure.subplots()
    rates = [result["ours"]["tokens_per_s"] for result in compared or results]
    if not compared:
        return _bars(axes, names, rates, [f"{rate:.0f}" for rate in rates], "tokens a second", color=AHEAD)
    ratios = [result["ratio"] for result in compared]
    labels = [
        f"{ratio['median']:.2f}  ({rate:.0f} against {result['peer']['tokens_per_s']:.0f} tokens/s)"
        for ratio, rate, result in zip(ratios, rates, compared, strict=True)
    ]
    spread = [[one["median"] - one["low"] for one in ratios], [one["high"] - one["median"] for one in ratios]]
    _ratios(axes, names, [ratio["median"] for ratio in ratios], labels, report["peer"], xerr=spread)
    return axes.set_xmargin(0.55)
