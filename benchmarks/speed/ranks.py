"""Two ranks against one, with PPO's robot preset, on loopback, and where their time goes. It needs two idle cores."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.shared import ONE_THREAD, free_port

ROLLOUT = 2000
TIMED_ROLLOUTS = 6  # after one that is not
ROUNDS = 3


def train(env: str) -> None:
    """Prints the first rank's milliseconds for each rollout."""
    import torch.distributed

    import reverie
    from reverie.extend import PPO

    spent: collections.Counter[str] = collections.Counter()

    def time_calls(owner: Any, name: str, part: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent[part] += time.perf_counter() - started
            return result

        timed.__module__ = function.__module__  # or the agent would be checked as one with a user's code
        setattr(owner, name, timed)

    time_calls(PPO, "update", "update")
    time_calls(torch.distributed, "all_reduce", "gradients")
    time_calls(torch.distributed, "all_gather_object", "votes")
    marks: list[dict[str, float]] = []
    steps = int(os.environ.get("WORLD_SIZE", 1)) * ROLLOUT * (1 + TIMED_ROLLOUTS)
    with tempfile.TemporaryDirectory() as out:
        settings = {"preset": "robot", "steps": steps, "eval_every": 0, "quiet": True, "out": out}
        reverie.train("ppo", env, on_metrics=lambda _: marks.append({**spent, "all": time.perf_counter()}), **settings)
    if marks:
        print(json.dumps({part: 1000 * (last - marks[0][part]) / TIMED_ROLLOUTS for part, last in marks[-1].items()}))


def measure(env: str, ranks: int) -> dict[str, float]:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-port", str(free_port())]
    launcher += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    words = [sys.executable, *launcher * (ranks > 1), "-m", __spec__.name, "--one", env]
    return json.loads(subprocess.check_output(words, env=os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    if env := parser.parse_args().one:
        train(env)
        return
    print(
        "| Environment | Ranks | Steps/s | Gain | A rollout, ms | Stepping | Learning | Exchanging gradients | Votes |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for env in ("Humanoid-v5", "HalfCheetah-v5"):
        rounds = [{ranks: measure(env, ranks) for ranks in (1, 2)} for _ in range(ROUNDS)]
        speeds = {}
        for ranks in (1, 2):
            whole, update, gradients, votes = (
                statistics.median(each[ranks].get(part, 0) for each in rounds)
                for part in ("all", "update", "gradients", "votes")
            )
            speeds[ranks] = 1000 * ranks * ROLLOUT / whole
            parts = (whole, whole - update - votes, update - gradients, gradients, votes)
            cells = [f"{speeds[ranks]:,.0f}", f"{speeds[ranks] / speeds[1]:.2f}x", *(f"{each:,.0f}" for each in parts)]
            print(f"| {env} | {ranks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
