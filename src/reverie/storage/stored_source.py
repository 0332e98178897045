"""The environment of a stored run, for the commands that come after training."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from reverie.agents.registry import find_stored_agent
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.user_code import UNNAMED, is_same_code
from reverie.envs.source import OFFLINE, EnvLike, EnvSource, Wrapper, find_env, wrapper_names
from reverie.storage.folder import RunFolder
from reverie.storage.sources import wrapped


def source_of_run(
    folder: RunFolder,
    env: EnvLike | None,
    env_args: dict[str, Any],
    wrappers: Sequence[Wrapper] | None = None,
    *,
    to_evaluate: bool = False,
) -> EnvSource:
    """A stored run's environment, or `env` in its place. Only the run's own gets the run's arguments."""
    outline = folder.read_outline()
    run = outline.run
    if wrappers is not None:
        run = dataclasses.replace(run, wrappers=tuple(wrapper_names("wrappers", wrappers)))
    own_name = outline.env_name
    own_args = run.env_args
    if to_evaluate and not run.eval_env:
        own_args = own_args | run.eval_env_args
    source = None if env is None else _find_for(outline.agent_name, env)
    if to_evaluate and run.eval_env and (source is None or _stands_for_eval_env(source, run.eval_env, own_name)):
        own_name = run.eval_env
        own_args = run.eval_env_args
    if source is None and own_name == OFFLINE:
        raise InputError(f"{folder.path} was learned offline, so it has no environment. Name one with --env.")
    source = source or _find_for(outline.agent_name, own_name)
    # Whatever stands in for a real machine may be that machine.
    is_hardware = run.hardware and own_name == outline.env_name
    if source.is_object:
        return wrapped(dataclasses.replace(find_env(source.name, env_args), is_hardware=is_hardware), run)
    if is_same_code(own_name, source.name):
        env_args = own_args | env_args
    elif left_out := sorted(own_args.keys() - env_args.keys()):
        Console().warn(
            f"{source.name} is not the run's environment, so it is made without the run's {', '.join(left_out)}. "
            "Pass --env-arg for any that it needs."
        )
    return wrapped(dataclasses.replace(source, args=env_args, is_hardware=is_hardware), run)


def _stands_for_eval_env(source: EnvSource, eval_name: str, training_name: str) -> bool:
    """Any code can be taken for an unnamed `eval_env`, unless it has the training environment's own name."""
    is_training_env = source.name == training_name and eval_name.startswith(UNNAMED)
    return is_same_code(eval_name, source.name) and not is_training_env


def _find_for(agent_name: str, env: EnvLike) -> EnvSource:
    try:
        return find_env(env)
    except InputError:
        # The file of the run's subclass may be the one that registers the environment's id.
        if ":" not in agent_name or ":" in str(env):
            raise
        with contextlib.suppress(InputError):
            find_stored_agent(agent_name)
    return find_env(env)
