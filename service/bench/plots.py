"""Bar charts of benchmark reports, for `--plot`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FASTER_COLOUR = "#2563b8"
SLOWER_COLOUR = "#c2571a"


@contextmanager
def saved_figure(path: Path | None) -> Iterator["Figure | None"]:
    """Yield a figure that is saved when the block ends. A bad path is refused first, before minutes of measuring."""
    if path is None:
        yield None
        return
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but needs a .png, .svg or .pdf file in a folder that exists.")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib") from error
    figure = Figure(layout="constrained")
    yield figure
    figure.savefig(path, dpi=120)


def _bars(axes: "Axes", names: list[str], values: list[float], labels: list[str], title: str, **style: Any) -> None:
    axes.bar_label(axes.barh(names, values, height=0.62, **style), labels, padding=4, fontsize=9)
    axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _ratios(axes: "Axes", names: list[str], ratios: list[float], labels: list[str], peer: str, **style: Any) -> None:
    colours = [FASTER_COLOUR if ratio >= 1 else SLOWER_COLOUR for ratio in ratios]
    _bars(axes, names, ratios, labels, f"times the speed of {peer}", color=colours, **style)
    axes.axvline(1, color="#555555", linewidth=1, linestyle=":")


def draw_kernels(figure: "Figure", report: dict[str, Any]) -> None:
    """Draw each kernel's share of its ceiling, and its speed over torch's."""
    results = report["results"]
    names = [f"{result['kernel']}: {result['case']}" for result in results]
    shares = [result["ceiling_share"] for result in results]
    ratios = [result["torch_ratio"] for result in results]
    figure.set_size_inches(11, 1.2 + 0.28 * len(results))
    figure.suptitle(f"{report['backend']} kernels on {report['device']}")
    left, right = figure.subplots(1, 2, sharey=True)
    _bars(left, names, shares, [f"{share:.0%}" for share in shares], "share of the ceiling", color=FASTER_COLOUR)
    _ratios(right, names, ratios, [f"{ratio:.2f}" for ratio in ratios], "torch")


def draw_serving(figure: "Figure", report: dict[str, Any]) -> None:
    """Draw the ratios to the peer with their ranges or, with no peer, our own rates."""
    compared = [result for result in report["results"] if result["peer"]]
    results = compared or report["results"]
    names = [result["description"] for result in results]
    rates = [result["ours"]["tokens_per_s"] for result in results]
    figure.set_size_inches(9, 1.2 + 0.42 * len(results))
    figure.suptitle(f"latentserve on {report['device']}, {report['threads']} threads")
    axes = figure.subplots()
    if not compared:
        _bars(axes, names, rates, [f"{rate:.0f}" for rate in rates], "tokens a second", color=FASTER_COLOUR)
        return
    ratios = [result["ratio"] for result in results]
    labels = [
        f"{result['ratio']['median']:.2f}  ({rate:.0f} against {result['peer']['tokens_per_s']:.0f} tokens/s)"
        for rate, result in zip(rates, results, strict=True)
    ]
    below = [ratio["median"] - ratio["low"] for ratio in ratios]
    above = [ratio["high"] - ratio["median"] for ratio in ratios]
    _ratios(axes, names, [ratio["median"] for ratio in ratios], labels, report["peer"], xerr=[below, above])
    axes.set_xmargin(0.55)
