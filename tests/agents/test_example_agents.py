"""The agents in examples/ that are built from the public blocks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, drop_checkpoints_after, table
from subclasses import backend
from toy_envs import Bandit, Toy

import reverie

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"learning_starts": 200, "batch_size": 32, "hidden_sizes": (32, 32), "learning_rate": 3e-3}


def resumed(agent, env, capsys, **settings):
    """The policy of a run that stayed on the tape, and that a broken copy of it has repeated."""
    usual = {"steps": 2000, "checkpoint_every": 1500, "eval_every": 0, "threads": 1, "quiet": True}
    whole = reverie.train(f"{EXAMPLES}/{agent}", env, out="whole", **usual | SIZES | settings)
    drop_checkpoints_after(shutil.copytree(whole, "broken"), 1600)
    assert_same_run(whole, reverie.resume("broken", quiet=True))
    assert (backend(whole), backend("broken"), capsys.readouterr().err) == ("tape", "tape", "")
    return reverie.load(whole)


def test_td3_finds_a_bandits_best_action(capsys):
    policy = resumed("td3.py:TD3", Bandit, capsys, noise_std=0.3, steps=3000, learning_rate=1e-3)
    assert np.abs((policy([0, 0]) - Bandit.best) / [4, 0.5]).max() < 0.1


class Gamble(Toy):
    """Action 0 pays -2. Action 1 pays -4 or 2, so its mean is higher and its worst is lower."""

    def observe(self):
        return np.zeros(2, np.float32)

    def outcome(self, action):
        return float(self.np_random.choice([-4, 2]) if action else -2), True, False


def test_qr_dqn_learns_the_quantiles_of_a_gamble(capsys):
    policy = resumed("qr_dqn.py:QRDQN", Gamble, capsys, n_atoms=8, kappa=0.1, prioritized=False, noisy=False)
    assert policy([0, 0]) == 1
    assert policy.inspect([0, 0]).q_values == pytest.approx([-2, -1], abs=0.5)
    safe, risky = policy._module.network({"vector": torch.zeros(1, 2)})[0].tolist()
    assert [*safe, *risky[:3], *risky[5:]] == pytest.approx([-2] * 8 + [-4] * 3 + [2] * 3, abs=0.4)


class Speeding(Toy):
    """Action 1 costs 1, and pays between 0 and 2, as the observation shows. An episode has 20 steps."""

    def observe(self):
        self.seen = super().observe()
        return self.seen

    def step(self, action):
        gain = action * (1 + float(self.seen[0]))
        observation, _, *endings, _ = super().step(action)
        return observation, gain, *endings, {"cost": float(action)}


def test_the_lagrangian_holds_a_cost_limit_that_plain_ppo_breaks(capsys):
    usual = {"steps": 40_960, "checkpoint_every": 30_000, "eval_every": 0, "log_info": ["cost"], "quiet": True}
    plain = reverie.train("ppo", Speeding, **usual)
    whole = reverie.train(f"{EXAMPLES}/ppo_lagrangian.py:Lagrangian", Speeding, cost_limit=5, out="whole", **usual)
    drop_checkpoints_after(shutil.copytree(whole, "broken"), 35_000)
    assert_same_run(whole, reverie.resume("broken", quiet=True))
    assert (backend(whole), backend("broken"), capsys.readouterr().err) == ("tape", "tape", "")
    assert 20 * float(table(plain)[-1]["info_cost"]) > 19
    assert 20 * np.mean([float(row["info_cost"]) for row in table(whole)[-4:]]) == pytest.approx(5, abs=0.7)
    assert [reverie.load(whole)([gain, 0]) for gain in (0, 0.9)] == [0, 1]
