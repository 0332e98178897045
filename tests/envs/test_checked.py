"""What one environment's answers are taken to mean."""

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Match, Toy

from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env
from reverie.envs.vector import EnvFault


def one_step(factory):
    with EnvPool(find_env(factory), 1) as pool:
        pool.reset(0)
        pool.step(np.zeros((1, 1)))
        return pool


def showing(value):
    class Picture(Match):
        def show(self, cue):
            return np.full((8, 8, 3), value)

    return lambda: Picture(image=[8, 8, 3])


@pytest.mark.parametrize("value", [0.1, 256, -1])
def test_a_pixel_that_a_byte_cannot_hold_is_a_fault_that_names_the_cast(value):
    with pytest.raises(EnvFault, match=rf"value {value}, which the cast to its space's dtype, uint8, would lose"):
        one_step(showing(value))


@pytest.mark.parametrize("value", [200.0, 200])
def test_a_whole_pixel_may_come_in_any_dtype(value):
    assert (one_step(showing(value)).observations["image0"] == 200).all()


def test_only_a_four_tuple_is_blamed_on_the_old_api():
    class Mistaken(Toy):
        def outcome(self, action):
            _a, _b, _c, _d, _e = range(4)

    class Old(Toy):
        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(EnvFault, match=r"step\(\) raised ValueError: not enough values"):
        one_step(Mistaken)
    with pytest.raises(EnvFault, match="old Gym API"):
        one_step(lambda: gym.wrappers.TimeLimit(Old(), 5))


@pytest.mark.parametrize(
    ("report", "success"),
    [
        ({"task": True}, True),
        ({"task": np.False_, "grasp": True}, False),
        ({"task": True, "grasp": False}, True),
        ({"left": True, "right": False}, False),
        ({}, None),
    ],
)
def test_success_may_be_a_table_of_flags(report, success):
    class Reports(Toy):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": report}

    assert one_step(Reports).episodes[0].success is success
