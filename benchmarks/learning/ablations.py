"""Sweeps Rainbow's ablations and writes their report."""

import argparse
from pathlib import Path

import reverie


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    runs = reverie.sweep(Path(__file__).with_suffix(".toml"), out=options.out, jobs=options.jobs)
    reverie.report(runs, out=options.out / "report.html", score="mean")


if __name__ == "__main__":
    main()
