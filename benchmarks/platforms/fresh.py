"""Fresh clones and virtual environments, which see nothing of this checkout's."""

import os
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.shared import ROOT


def own_names() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def attempt(*words: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, words)), cwd=cwd, env=own_names(), capture_output=True, text=True)


def run(*words: object, cwd: Path | None = None) -> str:
    """The command's output. A failure ends the benchmark."""
    done = attempt(*words, cwd=cwd)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def clone(folder: Path) -> Path:
    """Of the last commit."""
    run("git", "clone", "--quiet", ROOT, folder / "reverie")
    return folder / "reverie"


def new_python(folder: Path, beneath: Path | None = None) -> Path:
    """With the packages of the interpreter `beneath`, if one is given, which saves installing PyTorch again."""
    venv.create(folder, with_pip=not beneath, symlinks=True)
    python = folder / "bin/python"
    if beneath:
        own, shared = (run(each, "-c", "import site; print(site.getsitepackages()[0])") for each in (python, beneath))
        Path(own.strip(), "beneath.pth").write_text(shared)
    return python


def gigabytes(folder: Path) -> float:
    return int(run("du", "-sk", folder).split()[0]) * 1024 / 1e9
