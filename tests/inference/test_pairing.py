"""The parts of an observation meet a policy's by their names, and never by their position."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import layout_of

import reverie
from reverie.core.pairing import Pairing

COMMANDS = []
BOX = spaces.Box(-1, 1, (1,))


class Named(gym.Env):
    """Its keys show 1 and -1, in the order given."""

    action_space = spaces.Box(-10, 10, (1,))

    def __init__(self, keys=("target", "error")):
        self.observation_space = spaces.Dict(dict.fromkeys(keys, BOX))
        self.seen = {key: np.float32([value]) for key, value in zip(keys, (1, -1), strict=True)}

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        COMMANDS.append(float(action[0]))
        return self.seen, 0.0, True, False, {}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """It commands 5 times `observation.target`."""
    draws = np.random.default_rng(0).uniform(-1, 1, (2, 400, 1))
    demos = [{"observation.target": draws[0], "observation.error": draws[1], "action": 5 * draws[0]}]
    return reverie.offline("ppo", demos, updates=400, out=tmp_path_factory.mktemp("clone") / "run", quiet=True)


def uses_of(clone, **options):
    settings = {"steps": 1, "num_envs": 1, "eval_every": 1, "eval_episodes": 1, "compiled": False, "quiet": True}
    yield lambda: reverie.evaluate(clone, env=Named, episodes=1, **options)
    yield lambda: reverie.record(clone, env=Named, episodes=1, out="demos", quiet=True, **options)
    yield lambda: reverie.train("ppo", Named, init_from=clone, out="run", **settings, **options)


def test_other_names_are_refused_and_a_mapping_is_offered(clone):
    COMMANDS.clear()
    for use in uses_of(clone, env_args={"keys": ["aim", "miss"]}):
        with pytest.raises(reverie.InputError, match=r"--observation-key observation\.error=aim"):
            use()
    assert not COMMANDS


@pytest.mark.parametrize("renamed", [False, True])
def test_the_right_part_reaches_the_policy_and_stays_so(clone, renamed):
    pytest.importorskip("minari")
    COMMANDS.clear()
    keys = ["aim", "miss"] if renamed else ["target", "error"]
    mapping = {"observation_keys": {"observation.target": "aim", "error": "miss"}} if renamed else {}
    for use in uses_of(clone, env_args={"keys": keys}, **mapping):
        use()
    reverie.resume("run", env=Named, steps=2, quiet=True)
    reverie.evaluate("run", env=Named, episodes=1)
    COMMANDS.append(reverie.load("run")(Named(keys).seen)[0])
    assert pytest.approx([4.6] * 8, abs=1) == COMMANDS


def order(policy, env, **keys):
    made = [
        spaces.Dict({key: spaces.Box(-1, 1, (n,)) for key, n in each.items()})
        if isinstance(each, dict)
        else spaces.Box(-1, 1, (each,))
        for each in (policy, env)
    ]
    return Pairing.of(layout_of(made[0]), keys).order(layout_of(made[1]))


def test_lone_parts_pair_by_themselves_and_several_can_be_joined():
    assert order({"observation.state": 3}, 3) == [""]
    assert order({"observation.state": 3}, {"joints": 3}) == order(3, {"joints": 3}) == ["joints"]
    assert order({"joint_pos": 3}, {"q": 3}, joint_pos="q") == ["q"]
    with pytest.raises(reverie.InputError, match="--observation-key joint_pos=joint_vel"):
        order({"joint_pos": 3}, {"joint_vel": 3})
    assert order(3, {"a": 1, "b": 2}, observation="b,a") == ["b", "a"]
    assert order({"a": 1, "b": 2}, 3, **{"a,b": "observation"}) == [""]
    for policy, env, keys in [(3, {"a": 1, "b": 2}, {}), ({"a": 1, "b": 2}, 3, {"b,a": "observation"})]:
        with pytest.raises(reverie.InputError, match="Say which is which"):
            order(policy, env, **keys)
    with pytest.raises(reverie.InputError, match=r"a \(1 number\) cannot be the environment's a \(2 numbers\)"):
        order({"a": 1, "b": 2}, {"a": 2, "b": 1})
