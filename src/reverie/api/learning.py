"""The functions that train an agent."""

import os
from pathlib import Path
from typing import Any

from reverie.agents.registry import AgentLike, find_agent
from reverie.config.fields import Field, Rule, coerce
from reverie.core.console import Console
from reverie.core.entry import command
from reverie.core.signals import closing_on_signals
from reverie.envs.source import EnvLike
from reverie.storage.folder import RunFolder
from reverie.storage.offline_plan import plan_offline
from reverie.tools.notebook import Run
from reverie.training.hooks import Callback, Callbacks
from reverie.training.launch import resume_run, start_offline, start_run
from reverie.training.learner import Learner

PathLike = str | os.PathLike[str]
_UPDATES = Field("updates", int, None, Rule("", low=1))


@command
@closing_on_signals()
def train(
    agent: AgentLike | None = None,
    env: EnvLike | None = None,
    *,
    out: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Trains `agent` on `env`: an id, `module:Id-v0`, `file.py:factory`, a function that makes one, or an object.

    An object, or what a function makes, may be a batch, such as a Gymnasium vector environment.

    `agent` is a name such as "ppo", a subclass of a stock agent, or such a class as `file.py:Class`.
    `settings` are the flags of `reverie train AGENT --help`, such as `steps=50_000` or `gamma=0.9`.
    They override the `config` file, which overrides the `preset`. The file may name the agent and env.
    `on_metrics` and `on_evaluation` are given each row of those logs as a dict, and return True to stop early.
    One that has a second parameter is also given the run's `Curriculum`.
    """
    named = {name: value for name, value in {"out": out, "preset": preset}.items() if value is not None}
    run = start_run(
        agent,
        env,
        None if config is None else Path(config),
        settings | named,
        Console(quiet=quiet),
        Callbacks(on_metrics, on_evaluation),
    )
    return Run.of(run)


@command
@closing_on_signals()
def resume(
    run: PathLike,
    *,
    steps: int | str | None = None,
    env: EnvLike | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Continues a run from its latest checkpoint, up to `steps` in all if that is given.

    `env` stands in for an environment that has moved or has no name. `settings` are the other
    flags of `reverie resume --help`.
    """
    changes = settings if steps is None else settings | {"steps": steps}
    if "updates" in changes:
        changes = changes | {"updates": coerce(_UPDATES, changes["updates"])}
    return Run.of(resume_run(RunFolder(run), env, changes, Console(quiet=quiet), Callbacks(on_metrics, on_evaluation)))


@command
@closing_on_signals()
def offline(
    agent: AgentLike,
    demos: Any,
    *,
    updates: int | str | None = None,
    out: PathLike | None = None,
    preset: str | None = None,
    held_out: float | None = None,
    image_size: int | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Learns from `demos` alone, with no environment: flow and ppo clone, sac uses IQL, and cqn its own losses.

    The policy takes the data's own keys, and answers in its units. `held_out` is the share of the steps that only
    measures the loss: by default 0.1, or for flow 0.02. Pictures are resized to `image_size` a side; by default only
    those beyond 128 are, to 84.
    `on_metrics` is given each epoch's row, and with an `eval_env`, `on_evaluation` each evaluation's, as in `train`.
    `settings` are the other flags of `reverie offline AGENT --help`.
    """
    held_out = find_agent(agent).config_class.usual_held_out if held_out is None else held_out
    held_out = coerce(Field("held_out", float, 0.1, Rule("", low=0, high=0.9)), held_out)
    count = coerce(_UPDATES, updates)
    plan, info = plan_offline(
        agent,
        settings | {"demos": demos} | ({"preset": preset} if preset else {}),
        updates=count,
        held_out=held_out,
        image_size=coerce(Field("image_size", int, None, Rule("", low=8, high=1024)), image_size),
    )
    spaces = (info.observation_space, info.action_space)
    folder = None if out is None else os.fspath(out)
    callbacks = Callbacks(on_metrics, on_evaluation)
    return Run.of(
        start_offline(plan, spaces, Console(quiet=quiet), callbacks, updates=count, held_out=held_out, out=folder)
    )


@command
def online(
    agent: AgentLike, observation_space: Any, action_space: Any, *, preset: str | None = None, **settings: Any
) -> Learner:
    """Makes an agent that you drive one step at a time, from a loop of your own.

    `agent` is a name or a subclass, as for `train`. `settings` are its fields, `seed`, and `steps`, the length of its
    schedules. `demos`, `demo_keys`, `demo_rewards`, `init_from`, `init_critic`, `init_optimiser`, `action_mask`,
    `device`, `threads`, `precision`, `compiled`, `torch_compile`, `real_time`, `relative_to`, `max_change`,
    `clip_demo_actions` and `observation_keys` work as for `train`. With `hardware` or `real_time`, a policy that comes
    from demonstrations keeps to command limits.
    """
    return Learner._start(agent, observation_space, action_space, settings | ({"preset": preset} if preset else {}))
