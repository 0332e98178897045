"""The environments that a run's settings describe: one kind to train on, and one to evaluate on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reverie.envs.source import EnvLike, EnvSource, find_env, find_wrappers, wrapper_names
from reverie.storage.config import RunConfig


def with_code_named(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in which each wrapper and environment has become the name that a run folder stores."""
    named = dict(settings)
    for name in ("wrappers", "train_wrappers"):
        if name in named:
            named[name] = wrapper_names(name, named[name])
    if named.get("eval_env") not in (None, ""):
        named["eval_env"] = find_env(named["eval_env"]).name
    return named


def wrapped(source: EnvSource, run: RunConfig) -> EnvSource:
    """With the run's masks, and the wrappers that it has everywhere."""
    wrappers = find_wrappers(run.wrappers)
    return dataclasses.replace(source, wrappers=wrappers, action_mask=run.action_mask, plain_because=_why_plain(run))


def _why_plain(run: RunConfig) -> str:
    if not run.compiled:
        return "--no-compiled asks"
    return "it stands in for one machine, at that machine's pace" if run.controls_one_machine else ""


def training_source(env: EnvLike, run: RunConfig) -> EnvSource:
    """`env` with the run's arguments and all its wrappers."""
    wrappers = find_wrappers(run.wrappers + run.train_wrappers)
    source = dataclasses.replace(find_env(env, run.env_args), plain_because=_why_plain(run))
    return dataclasses.replace(
        source, wrappers=wrappers, action_mask=run.action_mask, logged_keys=run.log_info, is_hardware=run.hardware
    )


def evaluation_source(training: EnvSource, run: RunConfig) -> EnvSource:
    """The run's `eval_env`, or else the training environment with `eval_env_args` on top of its own."""
    if run.eval_env:
        return wrapped(find_env(run.eval_env, run.eval_env_args), run)
    return wrapped(dataclasses.replace(training, args=training.args | run.eval_env_args, logged_keys=()), run)
