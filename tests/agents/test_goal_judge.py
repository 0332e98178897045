"""Whatever judges relabelled goals, the environments that a run steps stay as they are."""

import contextlib
import dataclasses
import functools
import gc
import threading

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import Puck, Rover

import reverie
from reverie.envs.calls import MethodCall
from reverie.envs.detached import Detacher
from reverie.envs.goals import goals_of
from reverie.envs.opening import open_envs
from reverie.envs.source import find_env

HERE, NEAR = np.float32([[0.0]]), np.float32([[0.3]])


class Watched(Rover, gym.utils.EzPickle):
    """`copy.deepcopy` would construct another. Like a connection, its lock has no copy."""

    made = []

    def __init__(self):
        gym.utils.EzPickle.__init__(self)
        self.lock, self.closings = threading.Lock(), []
        self.made.append(self)

    def close(self):
        self.closings.append(1)


class Machine(Watched):
    metadata = {"hardware": True}


# Each gives what a user would, and comes with how many environments it may make for one that is stepped.
KINDS = {
    "class": (lambda: Watched, 2),
    "object": (Watched, 1),
    "factory of one": (lambda: functools.cache(lambda: Watched()), 1),
    "hardware": (lambda: Machine, 1),
    "batch": (lambda: lambda: gym.vector.SyncVectorEnv([Watched]), 1),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@contextlib.contextmanager
def judged(env, **options):
    with open_envs(find_env(env), 1, **options) as pool, goals_of(pool) as goals:
        pool.reset_all()
        yield pool, goals


@pytest.fixture(autouse=True)
def none_made(monkeypatch):
    monkeypatch.setattr(Watched, "made", [])


@every_kind
def test_a_judgement_moves_neither_the_live_goal_nor_its_generator(kind):
    given, count = KINDS[kind]
    with judged(given()) as (_, goals):
        live = Watched.made[0]
        before = live.goal.tolist(), live.np_random.bit_generator.state
        assert (goals.rewards(HERE, HERE).tolist(), goals.terminations(HERE, HERE).tolist()) == ([1], [False])
        assert (live.goal.tolist(), live.np_random.bit_generator.state) == before
        assert (len(Watched.made), live.closings) == (count, [])
    assert [spare.closings for spare in Watched.made[1:]] == [[1]] * (count - 1)


@every_kind
def test_the_judge_follows_a_curriculum(kind):
    with judged(KINDS[kind][0]()) as (pool, goals):
        assert goals.rewards(HERE, NEAR) == 0
        pool.call(MethodCall("set_reach", [0.5], {}))
        assert goals.rewards(HERE, NEAR) == 1


def test_a_method_that_needs_the_machine_itself_is_refused_by_name():
    class Asking(Machine):
        def compute_terminated(self, achieved, desired, info):
            return self.lock.locked()

    with judged(Asking) as (_, goals), pytest.raises(reverie.InputError, match=r"compute_terminated.*uses a lock"):
        goals.terminations(HERE, HERE)


class Arm(Puck):
    metadata = {"hardware": True}


def test_hardware_in_a_worker_is_not_opened_again():
    with pytest.raises(reverie.InputError, match="Leave out workers"), judged(f"{__file__}:Arm", workers=1):
        pass


@dataclasses.dataclass(slots=True)
class Slotted:
    counts: list


class Owner:
    def __init__(self):
        self.counts = [0]
        self.inner = {"slotted": (Slotted(self.counts),)}

    def count(self):
        self.inner["slotted"][0].counts[0] += 1
        return self.counts[0]


REACHES = {
    "method": lambda owner: owner.count,
    "closure": lambda owner: lambda: owner.count(),
    "partial": lambda owner: functools.partial(Owner.count, owner),
}


@pytest.mark.parametrize("reach", REACHES)
def test_a_copy_shares_nothing_however_it_reaches_its_owner(reach):
    owner = Owner()
    count = Detacher().copy_of(REACHES[reach](owner))
    assert ([count(), count()], owner.counts) == ([1, 2], [0])


def test_a_copy_that_is_dropped_does_not_close_the_originals_connection():
    closed = []
    owner = type("Connected", (Owner,), {"__del__": lambda _: closed.append(True)})()
    assert Detacher().copy_of(owner).count() == 1
    gc.collect()
    assert not closed
