"""The time of one CQN update (row 7), on one pinned core, taking turns with its baseline.

    python benchmarks/cqn_update.py --cqn PATH    # PATH: a checkout of github.com/younggyoseo/CQN

From state, the baseline is reverie's level-by-level reference. From pixels it is that checkout,
which is handed a ready batch, while reverie's time includes drawing one from replay.
"""

import argparse
import contextlib
import itertools
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
from updates import compare, print_header, print_profile, warmed_agent

from reverie.run.process import thread_limit

ENV, ACTIONS = "dm_control/walker-walk-v0", 6


def our_update(preset: str, *, batched: bool) -> Callable[[], None]:
    return warmed_agent("cqn", ENV, {"preset": preset, "compiled": batched})._learn


def their_update(checkout: Path) -> Callable[[], None]:
    sys.path.insert(0, str(checkout))
    sys.modules.setdefault("hydra", types.ModuleType("hydra"))  # imported there, but not used by the agent
    from cqn_dmc import CQNAgent

    sizes = {"feature_dim": 64, "hidden_dim": 512, "levels": 3, "bins": 5, "atoms": 51, "v_min": 0, "v_max": 200}
    schedule = {"critic_target_tau": 0.02, "num_expl_steps": 0, "update_every_steps": 1, "stddev_schedule": 0.1}
    with contextlib.redirect_stdout(None):  # it prints its networks
        agent = CQNAgent((9, 84, 84), (ACTIONS,), "cpu", 1e-4, use_logger=False, **sizes, **schedule)
    generator = np.random.default_rng(1)
    frames, next_frames = generator.integers(256, size=(2, 256, 9, 84, 84), dtype=np.uint8)
    actions, rewards = generator.random((256, ACTIONS), np.float32), generator.random((256, 1), np.float32)
    batches = itertools.repeat((frames, actions, rewards, np.full_like(rewards, 0.97), next_frames))
    return lambda: agent.update(batches, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cqn", type=Path, help="without it, the comparison from pixels is left out")
    parser.add_argument("--profile", action="store_true", help="also list where reverie's updates spend their time")
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print_header()
    with thread_limit(1):
        ours = our_update("vector", batched=True)
        compare("7: CQN, preset `vector`, from state", ours, our_update("vector", batched=False), 50, 3)
        if options.cqn:
            compare(
                "7: CQN, preset `control`, from pixels",
                our_update("control", batched=True),
                their_update(options.cqn),
                1,
                2,
            )
        if options.profile:
            for update, repeats in ((ours, 20), (our_update("control", batched=True), 1)):
                print_profile(update, repeats)


if __name__ == "__main__":
    main()
