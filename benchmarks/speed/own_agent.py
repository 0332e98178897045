"""Is an agent from the public blocks as fast as a stock one? The TD3 example, beside plain SAC of the same sizes.

    python3 run.py benchmark own_agent

Both have 128-128 networks, a batch of 256, an update at every step and the actor's at every second, on one pinned core.
"""

import os
import statistics
import tempfile
import time
from typing import Any

import reverie
from benchmarks.shared import ROOT

WARM_STEPS, TIMED_STEPS, ROUNDS = 2000, 4000, 3
SHARED = {"hidden_sizes": (128, 128), "batch_size": 256, "train_freq": 1, "learning_starts": 1000, "n_steps": 1}
AGENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "TD3": (f"{ROOT}/examples/td3.py:TD3", {}),
    "SAC": ("sac", {"preset": "plain", "actor_sizes": (128, 128), "actor_update_every": 2}),
}


def steps_per_second(agent: str, settings: dict[str, Any]) -> float:
    """Of a whole run, after its warm-up and its tracing."""
    times = {}
    with tempfile.TemporaryDirectory() as out:
        reverie.train(
            agent,
            "Pendulum-v1",
            out=out,
            steps=WARM_STEPS + TIMED_STEPS,
            log_every=1000,
            eval_every=0,
            quiet=True,
            on_metrics=lambda row: times.update({row["step"]: time.perf_counter()}),
            **SHARED | settings,
        )
    return TIMED_STEPS / (times[WARM_STEPS + TIMED_STEPS] - times[WARM_STEPS])


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rounds = [{name: steps_per_second(*each) for name, each in AGENTS.items()} for _ in range(ROUNDS)]
    speeds = {name: statistics.median(each[name] for each in rounds) for name in AGENTS}
    print(f"TD3 {speeds['TD3']:,.0f} steps/s, SAC {speeds['SAC']:,.0f}: {speeds['TD3'] / speeds['SAC']:.0%}")


if __name__ == "__main__":
    main()
