"""Sweeps Rainbow's ablations and writes their report. With Chromium and Playwright, also the README's picture of it."""

import argparse
import importlib.util
import shutil
from pathlib import Path

import reverie


def photograph(page: Path, picture: Path, browser: str) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 1040, "height": 800})
        tab.goto(page.resolve().as_uri())
        verdicts = tab.locator("table").first.bounding_box()
        tab.screenshot(
            path=picture,
            full_page=True,
            clip={"x": 0, "y": 0, "width": 1040, "height": verdicts["y"] + verdicts["height"] + 10},
        )
    print(f"Wrote {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    runs = reverie.sweep(Path(__file__).with_suffix(".toml"), out=options.out, jobs=options.jobs)
    reverie.report(runs, out=options.out / "report.html", score="mean")
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser and importlib.util.find_spec("playwright"):
        photograph(options.out / "report.html", options.out / "report.png", browser)


if __name__ == "__main__":
    main()
