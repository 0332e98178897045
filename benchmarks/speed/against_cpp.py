"""Rows 15 to 17: whole training runs on Pendulum beside RLtools, which is C++ throughout.

    python3 run.py benchmark against_cpp             # RLtools needs g++, and a BLAS such as libopenblas-dev
    python3 run.py benchmark against_cpp 15 --peer-python OTHER_VENV/bin/python

Each library has a process of its own on one pinned core, and is warmed by a first run that is not counted. They then
take turns, with seeds 4, 5, 6. A time is the CPU seconds of a whole call: for reverie that of `train`, with its
tracing, logs and checkpoints. A return is the greedy policy's, over the same 100 starts of Gymnasium's Pendulum-v1.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.shared import ONE_THREAD, ROOT, install_peers
from benchmarks.speed.speed import answer

GYMNASIUM, COMPILED = "Pendulum-v1", f"{ROOT / 'examples/compiled_pendulum.py'}:Pendulum"
Policy = Callable[[Any], Any]


class Row(NamedTuple):
    agent: str
    env: str
    lead: float  # that reverie aims for


ROWS = {"15": Row("ppo", COMPILED, 1), "16": Row("sac", COMPILED, 1.5), "17": Row("ppo", GYMNASIUM, 1)}
OURS = {
    "ppo": {"preset": "sb3", "steps": 303_104, "num_envs": 4, "n_steps": 1024, "batch_size": 256, "n_epochs": 2}
    | {"activation": "relu", "gamma": 0.9, "learning_rate": 1e-3, "log_std_init": math.log(2), "max_grad_norm": 0}
    | {"normalize_observations": True, "normalize_values": True},
    "sac": {"preset": "plain", "steps": 10_000, "buffer_size": 10_000, "batch_size": 100, "learning_rate": 1e-3}
    | {"hidden_sizes": [64, 64], "actor_sizes": [64, 64], "initial_temperature": 0.5},
}
THEIRS = {
    "ppo": {"TOTAL_STEP_LIMIT": 303_104, "N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024}
    | {"BATCH_SIZE": 256, "N_EPOCHS": 2, "GAMMA": 0.9, "INITIAL_ACTION_STD": 2.0, "ACTION_ENTROPY_COEFFICIENT": 0.0}
    | {"NORMALIZE_OBSERVATIONS": True},
    "sac": {"STEP_LIMIT": 10_000},
}
THEIR_PENDULUM = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = rl_tools::rl::environments::Pendulum<rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""  # noqa: E501


def our_trainer(row: Row) -> Callable[[int], Callable[[], Policy]]:
    import reverie

    def train(seed: int) -> Callable[[], Policy]:
        run = reverie.train(row.agent, row.env, seed=seed, eval_every=0, quiet=True, **OURS[row.agent])
        return lambda: reverie.load(run.path)

    return train


def their_trainer(row: Row) -> Callable[[int], Callable[[], Policy]]:
    import gymnasium
    import numpy as np
    import rltools

    def make() -> Any:
        """RLtools' actions lie within ±1. It gets the bare environment, and keeps the time limit itself."""
        env = gymnasium.make(GYMNASIUM).unwrapped
        env.spec, step = gymnasium.spec(GYMNASIUM), env.step
        env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        env.step = lambda action: step(2 * action)
        return env

    Path("environment.h").write_text(THEIR_PENDULUM)
    env = make if row.env == GYMNASIUM else {"path": str(Path.cwd()), "action_dim": 1, "observation_dim": 3}
    name = f"{row.agent}_{'python' if row.env == GYMNASIUM else 'native'}"
    module = getattr(rltools, row.agent.upper())(
        env, enable_evaluation=False, force_blas=True, interface_name=name, **THEIRS[row.agent]
    )

    def train(seed: int) -> Callable[[], Policy]:
        state = module.State(seed)
        while not state.step():
            pass
        return lambda: lambda observation: np.clip(2 * state.action(observation), -2, 2)

    return train


def mean_return(policy: Policy) -> float:
    import gymnasium

    env, total = gymnasium.make(GYMNASIUM), 0.0
    for seed in range(100):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, reward, _, is_over, _ = env.step(policy(observation))
            total += float(reward)
    return total / 100


def serve(library: str, row: Row) -> None:
    """Trains once for each seed that it is sent."""
    train = (our_trainer if library == "reverie" else their_trainer)(row)
    for line in sys.stdin:
        started = time.process_time()
        policy = train(int(line))
        seconds = time.process_time() - started
        print(f"\n{json.dumps({'seconds': seconds, 'return': mean_return(policy())})}", flush=True)


def compare(name: str, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            library: subprocess.Popen(
                [python.absolute(), __file__, name, "--serve", library],
                cwd=folder,
                env=os.environ | ONE_THREAD | {"RL_TOOLS_DISABLE_MKL": "1", "PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"},
                preexec_fn=lambda: os.sched_setaffinity(0, {options.core}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for library, python in (("reverie", Path(sys.executable)), ("rltools", options.peer_python))
        }
        rounds = [{each: answer(processes[each], str(seed)) for each in processes} for seed in (0, 4, 5, 6)][1:]
        for process in processes.values():
            process.communicate()
    seconds = {each: statistics.median(one[each]["seconds"] for one in rounds) for each in processes}
    returns = {each: ", ".join(f"{one[each]['return']:.0f}" for one in rounds) for each in processes}
    lead, target = seconds["rltools"] / seconds["reverie"], ROWS[name].lead
    cells = [f"{seconds[each]:.2f} | {returns[each]}" for each in processes]
    print(f"| {name} | {' | '.join(cells)} | {lead:.2f}x ({target}x{', **missed**' * (lead < target)}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has rltools")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, ROWS[options.rows[0]])
    options.peer_python = options.peer_python or install_peers()
    print("| Row | reverie, s | Its returns | RLtools, s | Its returns | reverie's lead (target) |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in options.rows:
        compare(name, options)


if __name__ == "__main__":
    main()
