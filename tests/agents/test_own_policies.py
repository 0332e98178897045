"""A user's own policy: its memory, and the settings that shape it."""

import enum
from dataclasses import dataclass

import pytest
import torch
from helpers import cli, drop_checkpoints_after
from torch import nn
from toy_envs import Toy

import reverie
from reverie.extend import Algorithm, NormalisingPolicy, Replay, TransitionConfig, setting


class Pace(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclass(frozen=True, kw_only=True)
class MyConfig(TransitionConfig):
    """Adds up what it sees."""

    width: int = 3
    gain: float = 1.0
    pace: Pace = setting(Pace.FAST, "Nothing reads it.", can_change=True)


class Summing(NormalisingPolicy):
    def __init__(self, config, *layouts):
        super().__init__(config, *layouts)
        self.layer, self.gain = nn.Linear(2, config.width), config.gain

    def blank_memory(self, count):
        return {"total": torch.zeros(count), "length": torch.zeros(count, dtype=torch.int64)}

    def recall(self, observations, memory):
        return observations | {"total": memory["total"] + self.gain * self.prepare(observations)["vector"][:, 0]}

    def remember(self, inputs, actions):
        return {"total": inputs["total"], "length": torch.ones_like(actions[:, 0]).long()}

    def forward(self, observations):
        return (observations["total"][:, None] > 0).float()

    def inspect(self, observations):
        return {"value": observations["total"], "hidden": observations["vector"]}


class Mine(Algorithm):
    config_class, policy_class = MyConfig, Summing
    defaults = {"num_envs": 2, "learning_starts": 4, "buffer_size": 100}

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.replay = Replay(self)

    def choose(self, observation, noise):
        return self.policy(observation)

    def learn(self):
        self.metrics.add({"is_slow": self.config.pace is Pace.SLOW})


def train(agent=Mine, **settings):
    return reverie.train(agent, Toy, **{"steps": 16, "eval_every": 0, "compiled": False, "quiet": True} | settings)


def test_its_memory_is_cleared_between_episodes():
    policy = reverie.load(train(normalize_observations=False))
    policy([0.5, 0])
    assert policy.inspect([0.25, 0]).value == 0.75
    policy.reset()
    assert policy.inspect([0.25, 0]).value == 0.25


def test_a_memory_that_cannot_work_is_refused():
    with pytest.raises(reverie.InputError, match="the memory of Summing has no frames"):
        train(frame_stack=2)
    lacking = type("Lacking", (Summing,), {"blank_memory": lambda self, count: {"total": torch.zeros(count)}})
    with pytest.raises(reverie.InputError, match="must have a 'length'"):
        train(type("Other", (Mine,), {"policy_class": lacking}))


def test_a_child_has_what_shaped_its_parent_though_nothing_declares_it():
    parent = train(normalize_observations=False, width=5, gain=2, pace="slow")
    child = reverie.load(train(init_from=parent))
    assert (child.inspect([0.25, 0]).value, child.module.config.pace) == (0.5, Pace.FAST)


def test_a_callback_sets_an_enum_and_a_resume_has_it():
    rows = []
    run = train(log_every=4, checkpoint_every=8, on_metrics=lambda row, curriculum: curriculum.set(pace="slow"))
    drop_checkpoints_after(run, 8)
    reverie.resume(run, on_metrics=rows.append, quiet=True)
    assert [row["is_slow"] for row in rows] == [1, 1]


def test_its_help_has_its_own_defaults(capsys):
    with pytest.raises(SystemExit):
        cli(capsys, "train", f"{__file__}:Mine", "--help")
    printed = " ".join(capsys.readouterr().out.split())
    assert ("Adds up what it sees." in printed, "first update. [4]" in printed) == (True, True)
