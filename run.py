#!/usr/bin/env python3
"""Sets reverie up in .venv on first use, then runs it. Needs only Python 3.11 or later.

python3 run.py train ppo CartPole-v1    any reverie command. An extra is installed when it is first needed
python3 run.py test                     the tests; further words go to pytest. --quick leaves out the slow ones
python3 run.py benchmark learning ppo   a script of benchmarks/, with its arguments
python3 run.py setup                    only install, with every extra and the development tools
python3 run.py setup mujoco report      only install, with these extras
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
RECORD = VENV / "reverie-setup.json"  # reverie reads it too, to come back here for an extra
CPU_TORCH = "torch==2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# Meta-World's. Were another installed first, adding that extra would change the physics under existing runs.
MUJOCO = "mujoco==3.3.0"


def succeeds(python: Path, *words: str, silent: bool = False) -> bool:
    # pip's output goes to stderr, so that a command's own output can be piped.
    output = subprocess.DEVNULL if silent else sys.stderr
    return subprocess.run([str(python), *words], stdout=output, stderr=output).returncode == 0


def install_torch(python: Path) -> None:
    """On Linux, pip's default torch brings gigabytes of CUDA libraries, which only a GPU can use."""
    has_torch = succeeds(python, "-c", "import importlib.metadata as m; m.version('torch')", silent=True)
    if has_torch or sys.platform != "linux" or shutil.which("nvidia-smi"):
        return
    print("Installing the CPU build of PyTorch...", file=sys.stderr)
    install = ("-m", "pip", "install", "--quiet", CPU_TORCH)
    if not (succeeds(python, *install, silent=True) or succeeds(python, *install, "--index-url", CPU_INDEX)):
        sys.exit(f"Could not install {CPU_TORCH}. Run `{python} -m pip install torch`, then this command again.")


def set_up(*asked: str) -> None:
    """Installs the core, these extras and those of earlier calls, unless that has been done."""
    import tomllib  # not at the top, so that an older Python gets as far as its message

    project = (ROOT / "pyproject.toml").read_bytes()
    known = tomllib.loads(project.decode())["project"]["optional-dependencies"]
    for extra in set(asked) - known.keys():
        sys.exit(f"There is no extra '{extra}'. Choose from: {', '.join(known)}.")
    before = {"extras": []}
    with contextlib.suppress(OSError, ValueError):
        before |= json.loads(RECORD.read_bytes())
    extras = sorted({*before["extras"], *asked} & known.keys())
    record = {"script": str(ROOT / "run.py"), "project": hashlib.sha256(project).hexdigest(), "extras": extras}
    if record == before:
        return
    if not (PYTHON.exists() and succeeds(PYTHON, "-m", "pip", "--version", silent=True)):
        try:
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError, SystemExit) as error:
            sys.exit(f"Could not create {VENV} ({error}). On Debian or Ubuntu, install python3-venv.")
    install_torch(PYTHON)
    suffix = f"[{','.join(extras)}]" if extras else ""
    pins = [MUJOCO] if {"mujoco", "dm-control"} & set(extras) else []
    print(f"Installing reverie{suffix} into {VENV}...", file=sys.stderr)
    if not succeeds(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{suffix}", *pins):
        sys.exit("The installation failed; pip's message is above.")
    RECORD.write_text(json.dumps(record))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  This script is what an older Python meets first.
        sys.exit("reverie needs Python 3.11 or later.")
    command, rest = sys.argv[1:2], sys.argv[2:]
    needs = {"setup": rest or ["all", "dev"], "test": ["all", "dev"], "benchmark": ["all"]}
    set_up(*needs.get("".join(command), []))
    if command == ["setup"]:
        return
    if command == ["test"]:
        os.chdir(ROOT)
        words = [str(PYTHON), "-m", "pytest", "--numprocesses", "auto", "--maxprocesses", "4"]
        words += ["--dist", "worksteal", *rest]
    elif command == ["benchmark"]:
        scripts = {
            path.stem: path for path in (ROOT / "benchmarks").glob("*/*.py") if "def main(" in path.read_text("utf-8")
        }
        if not rest or rest[0] not in scripts:
            sys.exit(f"Name a benchmark: {', '.join(sorted(scripts))}.")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        words = [str(PYTHON), "-m", f"benchmarks.{scripts[rest[0]].parent.name}.{rest[0]}", *rest[1:]]
    else:
        words = [str(PYTHON), "-m", "reverie", *command, *rest]
    if os.name == "nt":
        sys.exit(subprocess.run(words).returncode)
    os.execv(PYTHON, words)  # so that signals reach the run itself


if __name__ == "__main__":
    main()
