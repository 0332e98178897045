"""Run by each rank of `test_ranks.py`. It leaves what it found in files."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces
from helpers import OBSERVED, SMALL, SMALL_DREAMS, toy, train
from real_habits import Levels, vector
from toy_envs import Sampled, Toy

from reverie.core.state import capture_module
from reverie.extend import Noise
from reverie.training.trainer import Trainer

# One minibatch holds the whole rollout, so that two ranks' and one process's hold the same rows.
JOINED = {
    "steps": 128,
    "n_steps": 16,
    "batch_size": 64,
    "n_epochs": 3,
    "advantage_scope": "rollout",
    "normalize_rewards": True,
}
CASES = {agent: (agent, "Toy", {"rnd": True} if agent in ("ppo", "rainbow") else {}) for agent in SMALL}
CASES["storm"] = ("storm", "Match", {"env_args": {"image": [24, 24, 1]}} | SMALL_DREAMS)
CASES["imitation"] = ("ppo", "Toy", {"demos": "demos", "gail": True, "bc_epochs": 2, "target_kl": 1e-4})


def without_action_noise(noise):
    """Each rank draws its own, which one process could not repeat. With these, actions follow from observations."""
    return 0.5 + 0 * noise.uniform(noise._envs, 1)


class Staggered(Levels):
    def outcome(self, action):
        return super().outcome(action)[0], self.np_random.random() < 0.2, False


def teach(row, curriculum):
    curriculum.call("raise_level")
    curriculum.set(ent_coef=row["step"] / 1000)


def main():
    run = Trainer.run

    def run_and_keep(self):
        run(self)
        np.savez(f"{self.folder.path.name}-{self.ranks.rank}.npz", **capture_module(self.agent.policy))
        facts = [e.seed for e in self.pool.episodes] if not self.pool.calls else self._changes.history
        Path(f"{self.folder.path.name}-{self.ranks.rank}.json").write_text(json.dumps(facts))

    Trainer.run = run_and_keep
    for name, (agent, env, settings) in CASES.items():
        if name != "imitation" or Path("demos").exists():
            train(
                toy(env), name, agent, steps=400, eval_every=200, compiled=name in ("ppo", "rainbow", "sac"), **settings
            )
    # Each rank counts other numbers of set cells.
    grids = partial(Sampled, spaces.MultiBinary((2, 5, 5)), spaces.Discrete(2))
    train(grids, "grids", "storm", steps=96, compiled=False, **OBSERVED)
    # Its resets fall at other steps on each rank, and only the first rank's callback runs.
    adaptive = {"lr_schedule": "adaptive", "recurrent": "gru", "on_metrics": teach, "compiled": False}
    train(lambda: vector("NEXT_STEP", Staggered, count=2), "batch", steps=400, **adaptive)
    Noise.for_actions = without_action_noise
    for compiled in (True, False):
        train(Toy, f"joined-{compiled}", compiled=compiled, **JOINED)


if __name__ == "__main__":
    main()
