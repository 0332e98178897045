"""Runs the last commit's tests at the lowest versions that it declares, and at the newest ones.

    python3 run.py benchmark versions lowest tests/tools    # further words go to pytest

The newest leave out Meta-World, which would hold MuJoCo back. Each installation takes several gigabytes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.platforms.fresh import clone, new_python, own_names, run

SHOWN = ("torch", "numpy", "numba", "gymnasium", "mujoco", "dm-control", "onnxscript", "matplotlib", "pandas")


def passes(which: str, pytest_words: list[str], folder: Path) -> bool:
    checkout = clone(folder)
    python = new_python(folder / "venv")
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    left_out = ("all", "dev", "metaworld") if which == "newest" else ("all", "dev")
    wanted = [*project["dependencies"], *(each for name in extras if name not in left_out for each in extras[name])]
    if which == "lowest":
        run(python, "-m", "pip", "install", "--quiet", "uv")
        run(python, "-m", "uv", "pip", "install", "--quiet", "--resolution", "lowest-direct", *wanted)
        wanted = []
    run(python, "-m", "pip", "install", "--quiet", "--editable", f"{checkout}[dev]", *wanted)
    listed = json.loads(run(python, "-m", "pip", "list", "--format", "json"))
    found = {each["name"].lower().replace("_", "-"): each["version"] for each in listed}
    print(f"The {which}: " + ", ".join(f"{name} {found[name]}" for name in SHOWN), flush=True)
    words = [python, "-m", "pytest", "-q", "--numprocesses", "auto", "--dist", "worksteal", *pytest_words]
    return not subprocess.run(words, cwd=checkout, env=own_names()).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["lowest", "newest"])
    parser.add_argument("--keep", type=Path, help="a folder to install into, and to leave there")
    options, pytest_words = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not passes(options.which, pytest_words, (options.keep or Path(folder)).resolve()))


if __name__ == "__main__":
    main()
