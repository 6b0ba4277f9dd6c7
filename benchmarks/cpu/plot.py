"""Draws the speed-ups that `make bench-compiler` wrote."""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    records = json.loads(arguments.figures.read_text())["cases"]
    cells, shapes = (list(dict.fromkeys(r[key] for r in records)) for key in ("cell", "shape"))

    figure, grid = plt.subplots(
        2, 2, figsize=(10, 10.5), sharex="col", sharey=True, layout="constrained"
    )
    panels = grid.ravel()
    height = 0.8 / len(shapes)
    subjects = itertools.product(("plain", "tuned"), ("Inference", "Gradient"))
    for panel, (rival, work) in zip(panels, subjects, strict=True):
        for index, shape in enumerate(shapes):
            leads = [r[work][f"over_{rival}"] for r in records if r["shape"] == shape]
            places = np.arange(len(cells)) + (index + 0.5) * height - 0.4
            bars = panel.barh(places, leads, height, label=shape)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=f"{work}: speed-up over the {rival} lax.scan")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cells)), [cell.replace("_", " ") for cell in cells])
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        title="Rows, steps, inputs, units",
        loc="outside upper center",
        ncols=len(shapes),
        frameon=False,
    )
    figure.savefig(arguments.picture, dpi=90)


if __name__ == "__main__":
    main()
