"""Short runs of the stock agents' subclasses. They are eager unless they are asked to be `compiled`."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, make_agent, suited
from toy_envs import Toy

import reverie
from reverie.extend import CQN, PPO, SAC, STORM, Flow, Rainbow

STOCK = {"ppo": PPO, "rainbow": Rainbow, "cqn": CQN, "sac": SAC, "storm": STORM, "flow": Flow}
HEADS = {
    "ppo": "critic_head",
    "rainbow": "network.value.output",
    "cqn": "critic.value.head",
    "sac": "critics.0.head",
    "storm": "critic.head",
    "flow": "velocity.head.2",
}
every_agent = pytest.mark.parametrize("name", STOCK)


def run(agent, name, out="run", env=Toy, **settings):
    usual = {"steps": 160, "num_envs": 2, "eval_every": 0, "log_every": 32, "quiet": True, "compiled": False}
    usual |= {"env_args": suited(name)[1]} | ({"train_freq": 8} if name in ("rainbow", "sac") else {})
    return reverie.train(agent, env, out=out, **SMALL[name] | usual | settings)


def backend(folder):
    return json.loads(Path(folder, "run.json").read_text())["backend"]


def assert_resumes_exactly(agent, name, **settings):
    whole = run(agent, name, "whole", checkpoint_every=100, **settings)
    drop_checkpoints_after(shutil.copytree(whole, "broken"), 100)
    assert_same_run(whole, reverie.resume("broken", quiet=True))
    return whole


def built(name, agent_class=None, *, compiled=False, settings=None, **facts):
    agent_class = agent_class or STOCK[name]
    config = agent_class.config_class(**SMALL[name] | (settings or {}))
    return make_agent(agent_class, config, lambda: Toy(**suited(name)[1]), compiled=compiled, **facts)


def learned(name, agent_class, steps=44, **facts):
    agent, pool = built(name, agent_class, warn=pytest.fail, **facts)
    collect(agent, pool, steps, learn=True)
    return agent
