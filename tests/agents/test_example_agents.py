"""The agents in examples/ that are built from the public blocks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, drop_checkpoints_after
from subclasses import backend
from toy_envs import Bandit, Toy

import reverie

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
    policy = resumed("td3.py:TD3", Bandit, capsys, noise_std=0.3)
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
