"""The record in run.json."""

import json
from pathlib import Path

import numpy as np
from helpers import SMALL, train
from toy_envs import Toy

import reverie
from reverie.agents.registry import AGENTS


class FallsBack(AGENTS["ppo"].agent_class()):
    """Branches on a tensor from its third update on."""

    def loss(self, batch):
        return super().loss(batch) if self.updates < 2 or batch.value.sum() < 1e9 else {}


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def test_the_record_follows_the_back_end_and_keeps_the_rest():
    run = reverie.train(FallsBack, Toy, out="run", steps=32, num_envs=2, eval_every=0, quiet=True, **SMALL["ppo"])
    before = record(run)
    assert before["backend"] == "tape"
    reverie.resume(run, steps=256, quiet=True)
    before |= {name: record(run)[name] for name in ("settings", "changes")}
    assert record(run) == before | {"backend": "eager"}


def test_a_learners_record_follows_the_back_end():
    env = Toy()
    learner = reverie.online(FallsBack, env.observation_space, env.action_space, **SMALL["ppo"])
    before = record(learner.save("learner"))
    for _ in range(64):
        learner.act(np.zeros(2))
        learner.observe(1.0, np.zeros(2))
    assert before["backend"] == "tape"
    assert record(learner.save("learner")) == before | {"backend": "eager"}


def test_without_compiled_the_back_end_is_eager():
    assert record(train(Toy, "run", compiled=False))["backend"] == "eager"
