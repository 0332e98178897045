"""Plans runs without training them."""

import functools
from pathlib import Path

import numpy as np
from gymnasium import spaces
from toy_envs import Toy

from reverie.agents.registry import AGENTS
from reverie.envs.spaces import describe_env
from reverie.storage.offline_plan import plan_offline
from reverie.storage.plan import plan_learner, plan_new_run

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Camera(Toy):
    """Random pictures of that side."""

    def __init__(self, side=40, **options):
        super().__init__(**options)
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)


def episodes_of(env):
    """Two random ones."""
    env.action_space.seed(0)
    found = []
    for seed in range(2):
        actions = [env.action_space.sample() for _ in range(20)]
        first = env.reset(seed=seed)[0]
        observations, rewards, *_ = zip(*map(env.step, actions), strict=True)
        found.append({"obs": np.array([first, *observations]), "actions": actions, "rewards": list(rewards)})
    return found


def with_defaults(agent, **defaults):
    return type("Mine", (AGENTS[agent].agent_class(),), {"defaults": defaults})


def plan(agent, env="CartPole-v1", config=None, **given):
    """`config` is the text of a file, or its path."""
    if isinstance(config, str):
        Path("mine.toml").write_text(config)
        config = Path("mine.toml")
    return plan_new_run(agent, env, config, given)[0]


def plan_in(command, agent, make_env, **given):
    if command == "train":
        return plan(agent, make_env, **given)
    if command == "online":
        return plan_learner(agent, describe_env(make_env()), given)
    given = {"demos": episodes_of(make_env())} | given
    return plan_offline(agent, given, updates=given.pop("updates", None), held_out=0.1, image_size=None)[0]


def suited(agent, env=Toy, **options):
    """With continuous actions, unless the agent takes none."""
    return functools.partial(env, **{"continuous": agent != "rainbow"} | options)
