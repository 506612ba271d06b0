"""Draws speed.svg from the figures in performance.md: `python docs/speed.py`."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

HERE = Path(__file__).parent
PAGE = (HERE / "performance.md").read_text(encoding="utf-8")
OURS, PEER, LIMIT, INK = "#1f6feb", "#d9822b", "#c9ced6", "#57606a"


def row(label):
    """The numbers that lead the cells after `label`, in the first table row that has it."""
    cells = re.search(rf"\| {re.escape(label)} \|(.*)", PAGE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"(?:^|\|) ([\d,.]+)", cells)]


def draw_models(axes):
    places, labels = [], []
    for top, format in ((0, "BF16"), (3.6, "IQ4_XS")):
        ours, limit, *_ = row(format)
        said = rf"(\S+ \S+) gave (\d+) (?:tokens a second )?in {format} on an (H\d+)"
        peer, theirs, card = re.search(said, " ".join(PAGE.split())).groups()
        bars = axes.barh([top, top + 1, top + 2], [limit, ours, float(theirs)], color=[LIMIT, OURS, PEER])
        remark = "a separate run" if card == "H100" else f"a separate run, on an {card}"
        axes.bar_label(bars, [f"{limit:,.0f}", f"{ours:,.0f}", f"{theirs} ({remark})"], padding=4)
        places += [top, top + 1, top + 2]
        labels += [f"{format} limit", "Warpsmith", peer]
    axes.set_yticks(places, labels)
    axes.set(title="The whole model, one sequence: tokens a second", xticks=[], xmargin=0.15, yinverted=True)
    axes.spines["bottom"].set_visible(False)


def draw_layer(axes):
    tokens = [f"{count:.0f}" for count in row("Tokens")]
    ours = [floor / time for floor, time in zip(row("Qwen3-30B | Floor"), row("| Warpsmith"), strict=True)]
    theirs = [share / ratio for share, ratio in zip(ours, row("vLLM's time ÷ ours"), strict=True)]
    peer = re.search(r"in the same run, is (vLLM [\d.]+)'s Triton", PAGE)[1]
    axes.axhline(1, color=LIMIT, linewidth=2)
    axes.plot(tokens, ours, "o-", color=OURS, markersize=4, label="Warpsmith")
    axes.plot(tokens, theirs, "o-", color=PEER, markersize=4, label=f"{peer}, Triton (the same run)")
    axes.set(title="One BF16 MoE layer: share of the limit", xlabel="tokens", ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right", frameon=False)


def draw():
    style = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "axes.titlesize": 10, "ytick.left": False}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": INK}
    style |= {"figure.constrained_layout.w_pad": 0.12, "figure.constrained_layout.h_pad": 0.1}
    with mpl.rc_context(style):
        figure = Figure(figsize=(9, 3.1), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=[1.3, 1])
        draw_models(left)
        draw_layer(right)
        note = (
            "Qwen3-30B-A3B with random weights, on an H100. The limit is the bytes to read over the measured bandwidth."
        )
        figure.supxlabel(note, fontsize=8.5, color=INK)
        figure.savefig(HERE / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
