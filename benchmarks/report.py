"""Sums the rows up as a table and a plot."""

import collections

import numpy as np
from matplotlib import figure, ticker

GOALS = {
    "loss, eager, small": 8,
    "loss, eager, small (own formula)": 1,
    "loss, eager, 1M (own formula)": 1,
    "loss, graph, small (own formula)": 0.85,
    "loss, graph, 1M to 10M (own formula)": 0.85,
    "segmentation, time": 2,
    "segmentation, memory": 1,
    "loss, graph, small": 0.95,
    "loss, graph, 1M to 10M": 2,
    "loss, XLA, 1M": 1,
    "loss, new length each batch": 0.9,
    "ten times the input, time": 1,
    "ten times the input, memory": 1,
    "helpers, eager": 2,
    "helpers, graph": 0.95,
    "metrics, eager, small": 4,
    "metrics, graph, 1M to 4M": 3,
    "normaliser, eager, small": 4,
    "normaliser, graph, 1M to 4M": 3,
    "normaliser, beside NumPy": 2,
    "normaliser, adapt": 2,
    "normaliser, monitoring": 0.91,
    "standardize, eager": 2,
    "standardize, graph, 1M to 4M": 2,
    "fit, one replica": 0.95,
    "fit, two replicas": 0.95,
    "fit, XLA": 0.95,
    "fit, XLA, one masked example": 0.9,
    "first step, graph": 0.67,
    "first step, XLA": 0.67,
    "fit, padded text, graph": 3,
    "fit, padded text, XLA": 2,
    "fit, padding_mask without padding": 0.9,
    "fit, 12 outputs in 2 parts": 0.7,
    "normaliser, graph, batch unknown": 1.5,
    "head, 100% kept": 1,
    "head, 50% kept": 2,
    "head, 15% kept": 6,
    "fit, Dense head, 100% kept": 1,
    "fit, Dense head, 25% kept": 3,
    "fit, Dense head, memory": 3,
    "in-batch softmax": 1,
    "in-batch softmax, memory": 10,
    "head, memory, 8192 tokens": 5,
}


def _groups(rows):
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    return groups


def _mean(ratios, axis=None):
    return np.exp(np.mean(np.log(ratios), axis))


def table(rows):
    lines = ["| work | goal | ratio | quartiles | worst case | best case |", "|---" * 6 + "|"]
    for name, group in _groups(rows).items():
        ratios = [row.ratio for row in group]
        low, high = _mean([np.percentile(row.ratios, [25, 75]) for row in group], 0)
        cells = [name, GOALS.get(name, ""), f"**{_mean(ratios):.2f}**", f"{low:.2f} to {high:.2f}"]
        cells += [f"{pick(ratios):.2f}" if len(group) > 1 else "" for pick in (min, max)]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def plot(rows, path):
    groups = _groups(rows)
    canvas = figure.Figure((9, 1 + 0.26 * len(groups)), layout="constrained")
    axes = canvas.subplots()
    for y, (name, group) in enumerate(groups.items()):
        ratios = [row.ratio for row in group]
        axes.plot(ratios, [y] * len(ratios), ".", color="silver", label="one case")
        axes.plot(_mean(ratios), y, "o", color="tab:blue", label="geometric mean")
        axes.plot(GOALS.get(name, np.nan), y, "|", color="tab:red", ms=12, mew=2, label="goal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the best peer's time or memory, over ours (higher is better)")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16], minor=False)
    axes.xaxis.set(major_formatter="{x:g}x", minor_locator=ticker.NullLocator())
    axes.set_yticks(range(len(groups)), groups)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid(color="whitesmoke")
    axes.legend(handles=axes.lines[:3], loc="center right")
    canvas.savefig(path, dpi=100)
