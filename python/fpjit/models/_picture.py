"""The picture of a ranking: KL against bits, and sensitivity by layer."""

import io
import math
import re
import statistics
from collections import defaultdict
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from ._results import Findings

# Text stays text, and the same findings give the same bytes.
STYLE: Any = {
    **{"svg.fonttype": "none", "svg.hashsalt": "fpjit", "text.parse_math": False, "font.size": 9},
    **{"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False},
}
WINNER, CALIBRATED, NEAREST, SCREENED = "#c2410c", "#1d4ed8", "#52525b", "#c4c4cc"
MOST_KINDS, LONGEST_LABEL, LEAST_KL = 9, 60, 1e-9


def label(text: str) -> str:
    """XML has no place for control characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 1]}…"


def draw_front(axes: Any, found: Findings) -> None:
    ranked = sorted(found.finalists, key=lambda each: -each.kl)
    finite = [max(each.kl, LEAST_KL) for each in ranked if math.isfinite(each.kl)] or [1.0]
    ratios = [each.kl / each.estimated_kl for each in ranked if each.estimated_kl]
    gain = statistics.median([ratio for ratio in ratios if math.isfinite(ratio)] or [1.0])
    dots = [(each.bits_per_value, each.kl * gain) for each in found.screened]
    axes.plot(*zip(*dots, strict=True), ".", color=SCREENED, label="screened (estimated)")
    axes.axvline(found.budget, color=SCREENED, linestyle="--", linewidth=1)
    top, widths = 2 * max(finite), [each.bits_per_value for each in ranked]
    for place, each in enumerate(ranked):
        color = CALIBRATED if each.is_calibrated else NEAREST
        color = WINNER if each is found.winner else color
        point = each.bits_per_value, min(max(each.kl, LEAST_KL), top)
        marker = ("o" if each.is_calibrated else "s") if math.isfinite(each.kl) else "^"
        axes.errorbar(*point, yerr=2 * (each.kl_error or 0), marker=marker, color=color, ms=5)
        # Labels stand in a column in the order of their points, so none covers another.
        axes.annotate(
            label(each.name.replace(",tensor_scale=yes", "")),
            point,
            (1.02, 1 - (place + 0.5) / len(ranked)),
            textcoords="axes fraction",
            color=color,
            va="center",
            weight="bold" if each is found.winner else "normal",
            arrowprops={"arrowstyle": "-", "color": color, "alpha": 0.35, "relpos": (0, 0.5)},
        )
    axes.set(yscale="log", ylim=(min(finite) / 2, top), xlim=(min(widths) - 0.5, max(widths) + 0.5))
    axes.set(xlabel="bits for each rounded value", ylabel="KL from the original, in nats")
    axes.legend(loc="lower left")


def draw_layers(axes: Any, found: Findings) -> None:
    """Tensors whose names differ only in a number form a line, if a model has few such kinds."""
    lines = defaultdict(list)
    for layer in found.layers:
        number = re.search(r"(?<![^.])\d+\.", layer.name)
        kind = layer.name[number.end() :] if number else layer.name
        lines[kind.removesuffix(".weight")].append((int(number[0][:-1]) if number else 0, layer.kl))
    is_regular = len(lines) <= MOST_KINDS and all(len(dict(p)) == len(p) for p in lines.values())
    if not is_regular:
        lines = defaultdict(list, {"all": list(enumerate(layer.kl for layer in found.layers))})
    drawn = [
        axes.plot(*zip(*((x, max(y, LEAST_KL)) for x, y in points), strict=True), ".-", lw=1)[0]
        for points in lines.values()
    ]
    axes.legend(drawn, map(label, lines), loc="center left", bbox_to_anchor=(1.0, 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(yscale="log", xlabel="layer" if is_regular else "tensor", ylabel="estimated KL")
    axes.set_title("Sensitivity: each tensor alone in the best single spec", loc="left")


def draw(found: Findings) -> str:
    with mpl.rc_context(STYLE):
        heights = max(3.6, 0.22 * len(found.finalists)), 2.2
        figure = Figure(figsize=(9, sum(heights) + 1.4), layout="constrained")
        front, layers = figure.subplots(2, height_ratios=heights)
        front.set_title(label(found.model), loc="left", weight="bold")
        draw_front(front, found)
        draw_layers(layers, found)
        for axes in (front, layers):
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(axis="y", alpha=0.25)
        low, high = front.get_ylim()
        front.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    return svg.getvalue()
