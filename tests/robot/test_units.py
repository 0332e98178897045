"""A policy never moves a machine whose units are not those that it learned in."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, layout_of, plain, read_demos, train

import reverie
from reverie.core.actions import ActionLayout
from reverie.inference.fitting import require_fit

SENT = []
DEGREES = 180 / np.pi
QUICK = {"compiled": False, "hidden_sizes": [8], "quiet": True}


def refused():
    return pytest.raises(reverie.ReverieError, match="units seem to differ")


class Gantry(gym.Env):
    """Two position targets, in metres times `unit`."""

    def __init__(self, unit=1.0, low=(0.1, -0.2), high=(0.5, 0.2), start=(0.2, 0.05)):
        self.action_space = spaces.Box(np.float32(low) * np.float32(unit), np.float32(high) * np.float32(unit))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.start = np.float32(start) * np.float32(unit)

    def reset(self, *, seed=None, options=None):
        return self.start, {}

    def step(self, action):
        SENT.append(action)
        return self.start, 0.0, True, False, {}


def demos(unit):
    targets = np.stack([np.linspace(0.2, 0.45, 40), 0.05 + 0.1 * np.sin(np.arange(40) / 5)], 1)
    poses = np.concatenate([targets[:1], targets - 0.002])
    return [{"observations": unit * poses, "actions": unit * targets}]


@pytest.fixture(scope="module")
def clones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clones")
    return {
        unit: reverie.offline("ppo", demos(unit), updates=1, relative_to="observation", out=folder / str(unit), **QUICK)
        for unit in (1, DEGREES, 1000)
    }


WIDE = {"low": (-0.5, -0.5), "high": (0.5, 0.5)}
OPEN = {"low": (-np.inf, -np.inf), "high": (np.inf, np.inf)}


@pytest.mark.parametrize(
    ("learned", "args"),
    [
        (1000, {}),
        (1, {"unit": 1000}),
        (DEGREES, WIDE),
        (1, {"unit": DEGREES} | WIDE),  # within the bounds, so only the reading shows it
        (1000, OPEN),
    ],
)
def test_every_way_to_a_machine_in_other_units_is_refused_before_a_move(clones, learned, args):
    pytest.importorskip("minari")
    clone, env = clones[learned], Gantry(**args)
    going_on = {"init_from": clone, "env_args": args, "steps": 4, "num_envs": 1, "eval_every": 0} | QUICK
    spaces_of_env = (env.observation_space, env.action_space)
    SENT.clear()
    for use in (
        lambda: reverie.evaluate(clone, env=Gantry, env_args=args, episodes=1),
        lambda: reverie.record(clone, env=Gantry, env_args=args, episodes=1, out="demos", hardware=True, quiet=True),
        lambda: reverie.train("ppo", Gantry, **going_on),
        lambda: reverie.train("ppo", Gantry, hardware=True, **going_on),
        lambda: reverie.online("ppo", *spaces_of_env, init_from=clone, compiled=False).act(env.start),
    ):
        with refused():
            use()
    assert not SENT


def test_data_in_other_units_is_refused_before_training(clones, tmp_path):
    for use in (
        lambda: reverie.offline("ppo", demos(1000), eval_env=Gantry, out="run", updates=1, **QUICK),
        lambda: reverie.offline("ppo", demos(1), init_from=clones[DEGREES], out="run", updates=1, **QUICK),
        lambda: reverie.train("ppo", Gantry, demos=demos(1000), clip_demo_actions=True, out="run", steps=0, **QUICK),
    ):
        with refused():
            use()
    assert not (tmp_path / "run").exists()
    mixed = [demos(1000)[0] | {"actions": demos(1)[0]["actions"]}]
    with pytest.raises(reverie.InputError, match=r"observation\[0\] around .* bounds are \[-1, 1\]"):
        read_demos(mixed, spaces.Box(-1, 1, (2,)), Gantry().action_space, needs_rewards=False)


def test_what_the_normaliser_has_seen_must_meet_the_observations_bounds(clones):
    policy, actions = reverie.load(clones[1000]).module, ActionLayout(plain(Gantry(1000).action_space))
    require_fit(policy, layout_of(spaces.Box(0, 400, (2,))), actions, "it")
    with pytest.raises(reverie.InputError, match=r"learned observation\[0\] within"):
        require_fit(policy, layout_of(spaces.Box(-1, 1, (2,))), actions, "it")


def test_a_policy_without_demonstrations_goes_by_its_bounds():
    run = train(lambda: Gantry(**WIDE), "run", steps=32, **SMALL["ppo"])
    reverie.evaluate(run, env=Gantry, env_args={"unit": 10} | WIDE, episodes=1)
    for unit in (1000, DEGREES, 0.01):
        with refused():
            reverie.evaluate(run, env=Gantry, env_args={"unit": unit} | WIDE, episodes=1)
    with refused():
        reverie.resume(run, env=lambda: Gantry(1000, **WIDE), steps=64, quiet=True)


@pytest.mark.parametrize(
    "args",
    [
        {"high": (0.3, 0.1)},  # the data oversteps them
        {"low": (-1000, -1000), "high": (1000, 1000)},
        {"low": (0.1, 0), "high": (0.5, 0)},  # a joint is locked
        {"start": (0.004, 0)} | WIDE,  # it is parked
        {"start": (0, 0)} | OPEN,
        {"start": (1, -0.6)} | OPEN,
    ],
)
def test_other_bounds_and_starts_in_the_same_units_are_taken(clones, args):
    assert reverie.evaluate(clones[1], env=Gantry, env_args=args, episodes=1, hardware=True).lengths == [1]
