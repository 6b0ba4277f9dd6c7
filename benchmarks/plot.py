"""Draws the times that `peers.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

MARKERS = {"Flax": "o", "PyTorch": "s", "ONNX Runtime": "^"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    modes = json.loads(arguments.times.read_text())

    figure, panels = plt.subplots(
        1, len(modes), figsize=(10, 4.6), sharey=True, layout="constrained"
    )
    for panel, (mode, cases) in zip(panels, modes.items(), strict=True):
        panel.axvline(1, color="black", label="jax_rnn")
        for peer, marker in MARKERS.items():
            ratios = {name: t[peer] / t["jax_rnn"] for name, t in cases.items() if peer in t}
            if ratios:
                panel.plot(list(ratios.values()), list(ratios), marker, label=peer)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.set(title=mode, xlabel="Time as a multiple of jax_rnn's")
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right")
    figure.savefig(arguments.picture, dpi=90)


if __name__ == "__main__":
    main()
