"""Trains one run on two hosts, cuts the link between them, and resumes. The hosts are network namespaces.

    sudo python3 run.py benchmark two_hosts    # needs Linux and iproute2

Each host has torchrun, one rank and one address, and they share only a cable and the run's folder.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.shared import ONE_THREAD
from reverie.storage.checkpoints import CheckpointStore

HOSTS = {f"reverie-{os.getpid()}-{number}": f"10.77.0.{number + 1}" for number in range(2)}
LINK = "cable"
RANK_TIMEOUT = 20
STEPS = {"ppo": 60_000, "rainbow": 6000, "sac": 3000, "cqn": 3000, "storm": 3000}
ENVS = {"sac": "Pendulum-v1", "cqn": "Pendulum-v1"}


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for host in HOSTS:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        first, second = HOSTS
        ip("link", "add", LINK, "netns", first, "type", "veth", "peer", "name", LINK, "netns", second)
        for host, address in HOSTS.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", host, "link", "set", "lo", "up")
            ip("-n", host, "link", "set", LINK, "up")
        yield


@contextlib.contextmanager
def job(*words: object) -> Iterator[list[subprocess.Popen[str]]]:
    """One reverie command, under each host's torchrun."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, (host, address) in enumerate(HOSTS.items()):
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank", str(rank)]
            launcher += ["--nproc-per-node", "1", "--master-addr", next(iter(HOSTS.values())), "--local-addr", address]
            command = ["ip", "netns", "exec", host, *launcher, "-m", "reverie", *map(str, words), "--quiet"]
            names = os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": LINK}
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=names, stderr=subprocess.PIPE, text=True))
            )
            stack.callback(processes[-1].terminate)
        yield processes


def finish(*words: object) -> None:
    with job(*words) as processes:
        for process in processes:
            errors = process.communicate(timeout=900)[1]
            if process.returncode:
                sys.exit(f"{words} failed:\n{errors}")


def weights(run: Path, rank: int) -> list[np.ndarray]:
    state = CheckpointStore(run / "checkpoints" / (f"rank-{rank}" if rank else "")).load_latest(sys.exit)
    return list(state["agent"]["policy"].values())


def drill(agent: str, folder: Path) -> bool:
    steps = STEPS[agent]
    words = ["train", agent, ENVS.get(agent, "CartPole-v1"), "--steps", steps, "--eval-every", 0]
    words += ["--checkpoint-every", steps // 10, "--rank-timeout", RANK_TIMEOUT, "--out"]
    whole, cut = folder / f"{agent}-whole", folder / f"{agent}-cut"
    finish(*words, whole)
    are_equal = all(map(np.array_equal, weights(whole, 0), weights(whole, 1)))

    with job(*words, cut) as processes:
        while CheckpointStore(cut / "checkpoints").newest() < steps // 2 and processes[0].poll() is None:
            time.sleep(0.02)
        ip("-n", next(iter(HOSTS)), "link", "set", LINK, "down")
        cut_at = time.monotonic()
        messages = [process.communicate(timeout=30 * RANK_TIMEOUT)[1] for process in processes]
        seconds = time.monotonic() - cut_at
    have_said = all("lost touch with another rank" in text for text in messages) and all(
        process.returncode for process in processes
    )
    ip("-n", next(iter(HOSTS)), "link", "set", LINK, "up")
    finish("resume", cut)
    is_exact = (whole / "policy.safetensors").read_bytes() == (cut / "policy.safetensors").read_bytes()
    print(f"| {agent} | {are_equal} | {have_said}, after {seconds:.0f} s | {is_exact} |", flush=True)
    return are_equal and have_said and is_exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args()
    print("| Agent | Equal weights | Both hosts end with a message | Resumes exactly |\n|---|---|---|---|")
    with two_hosts(), tempfile.TemporaryDirectory() as folder:
        results = [drill(agent, Path(folder)) for agent in options.agents]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
