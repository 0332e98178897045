"""What several benchmarks need: the peers, one thread, a port."""

import socket
import subprocess
import venv
from importlib import metadata
from pathlib import Path

from run import install_torch

ROOT = Path(__file__).resolve().parents[1]
TASKS_FILE = ROOT / "benchmarks/tasks.py"
# CleanRL assigns one-element arrays to scalars, which NumPy refuses from 2.4 on.
PEER_PACKAGES = (
    *("stable-baselines3", "sb3-contrib", "sbx-rl", "tianshou", "rsl-rl-lib", "rltools==2.2.1"),
    *("tyro", "einops", "opencv-python-headless", "pygame-ce", "numpy<2.4"),
)
SHARED_PACKAGES = ("gymnasium", "mujoco", "ale-py", "minatar", "minigrid", "box2d")
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "PYTHONPATH": str(ROOT),  # a peer's interpreter finds the benchmarks by it
}


def install_peers() -> Path:
    """With the same torch and simulators as this environment has."""
    folder = ROOT / ".venv-peers"
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists() or done.read_text() != str(PEER_PACKAGES):
        venv.create(folder, with_pip=True)
        install_torch(python)
        pins = [f"{name}=={metadata.version(name)}" for name in SHARED_PACKAGES]
        subprocess.run([python, "-m", "pip", "install", "gymnasium[mujoco]", *pins, *PEER_PACKAGES], check=True)
        done.write_text(str(PEER_PACKAGES))
    return python


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
