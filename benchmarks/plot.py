"""Draws docs/scaling.png from the measurements in docs/scaling.json and from `roundel plan`.

python -m benchmarks.plot
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.hosts import resnet50_sizes
from roundel._plan import STRATEGIES, Cluster, predict

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = ["#8c8c8c", "#e69f00", "#0072b2", "#009e73"]
RANKS_PER_HOST = 4


def main():
    record = json.loads((DOCS / "scaling.json").read_text())
    step, parameters = record["2x4"]["step"], sum(resnet50_sizes())
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    exact = [strategy for strategy in STRATEGIES if "float" in strategy.name]
    hosts = [2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256]
    for strategy, colour in zip(exact, COLOURS, strict=True):
        curve = [predict(Cluster(parameters, step, n, RANKS_PER_HOST, 1), strategy) for n in hosts]
        ranks = [n * RANKS_PER_HOST for n in hosts]
        axes.plot(ranks, [100 * p.efficiency for p in curve], "--", color=colour)
        who = "Roundel" if strategy.roundel else "DDP over Gloo"
        layouts = [layout for layout in record if layout.startswith("2x")]
        axes.plot(
            [2 * int(layout[2:]) for layout in layouts],
            [100 * record[layout]["efficiency"][strategy.name] for layout in layouts],
            "o-",
            color=colour,
            label=f"{who}: {strategy.name}",
        )
    axes.axvspan(8.8, 1300, color="#f2f2f2", zorder=0)
    axes.text(4, 102.5, "measured, 2 hosts", ha="center")
    axes.text(100, 102.5, "projection by roundel plan, 4 ranks on each host", ha="center")
    axes.set_xscale("log", base=2)
    ticks = [2, 4, 8, 32, 256, 1024]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set(
        xlim=(1.7, 1300), ylim=(20, 107), xlabel="ranks, or GPUs", ylabel="scaling efficiency, %"
    )
    axes.set_title(f"ResNet-50's gradients over 1 Gbit/s links, with a step of {step:.1f} s")
    axes.legend(loc="lower left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "scaling.png", dpi=110)


if __name__ == "__main__":
    main()
