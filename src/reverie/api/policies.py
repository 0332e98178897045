"""The functions that use a trained policy."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.config.fields import Field, Rule, coerce, fields_of
from reverie.core.console import Console
from reverie.core.entry import command
from reverie.core.errors import InputError
from reverie.core.signals import closing_on_signals
from reverie.core.user_code import find_function
from reverie.distributed.process import fixed_arithmetic, pick_threads
from reverie.envs.source import EnvLike, Wrapper, find_env
from reverie.envs.statistics import refuse_statistics
from reverie.inference.evaluation import Evaluation
from reverie.inference.policy import Policy
from reverie.inference.recording import EXPERT, record_episodes
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.plan import load_policy_of_run
from reverie.storage.policy_file import load_policy, origin_of_policy
from reverie.storage.seen_observations import seen_observations
from reverie.storage.sources import with_code_named, wrapped
from reverie.storage.stored_source import source_of_run
from reverie.tools.evaluating import evaluate_policy, fitted_to_machine
from reverie.tools.export.agreement import CHECKED_BATCHES, CHECKED_STEPS
from reverie.tools.export.onnx_file import export_policy
from reverie.tools.video.episodes import MAX_DREAM_STEPS, write_dream_video

PathLike = str | os.PathLike[str]


@command
def load(run: PathLike, *, best: bool = False, seed: int | None = None) -> Policy:
    """Loads a run folder's latest or best policy, or a policy file. `seed` is for sampled actions."""
    module = _load_module(run, best)
    return Policy(module, seed, (RunFolder(run).path.absolute(), best))


@command
def make_env(run: PathLike, **env_args: Any) -> Any:
    """Makes the environment of a run or of an id, with its family's adapter.

    A run's has its `wrappers` too, and `env_args` add to those that it trained with.
    """
    folder = RunFolder(run)
    # An id's namespace, as in ALE/Pong-v5, is no folder.
    is_in_a_folder = folder.path.exists() or (len(folder.path.parts) > 1 and folder.path.parent.is_dir())
    if isinstance(run, str) and not folder.config.is_file() and (":" in run or not is_in_a_folder):
        return find_env(run, env_args).make()
    return source_of_run(folder, None, env_args).make()


@command
@closing_on_signals()
def evaluate(
    run: PathLike | Callable[..., Any],
    *,
    episodes: int = 10,
    seed: int = 0,
    best: bool = False,
    max_episode_steps: int | None = None,
    env: EnvLike | None = None,
    env_args: dict[str, Any] | None = None,
    video: PathLike | None = None,
    sample: bool | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    hardware: bool = False,
    control_period: float | None = None,
    observation_keys: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Plays episodes, and writes a video of them if `video` names an .mp4 or .gif file.

    `run` is a run folder, a policy file, a loaded policy, or any function from an observation to an action. A function
    with a parameter called `action_mask` is given the mask. `env` is needed unless the policy is of a run.
    By default they are played on the run's `eval_env`, if it has one. `wrappers` stand in for the run's.
    Actions are greedy unless `sample` is true; by default that is as in the run's own evaluations.
    With `hardware`, or on a run's own hardware, there is only one connection. `control_period` is the run's by default.
    `observation_keys` say which part of the observation each of the policy's is, where their names differ.
    The result has `mean_return`, `returns`, `lengths`, `success_rate` and `final_success_rate`.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    policy: Any
    if isinstance(run, str | os.PathLike):
        policy = _load_module(run, best)
        folder: RunFolder | None = None if RunFolder(run).path.is_file() else RunFolder(run)
    elif not callable(run):
        raise InputError(f"evaluate takes a run folder, a loaded policy or a function, not a {type(run).__name__}.")
    elif best or (sample and not isinstance(run, Policy)):
        raise InputError("best is for a run folder, and sample for that or a loaded policy. Leave it out.")
    elif isinstance(run, Policy):
        policy = run._module
        path, best = run._origin or (None, False)
        folder = RunFolder(path) if path and RunFolder(path).config.is_file() else None
    else:
        policy = run
        folder = None
    return evaluate_policy(
        policy,
        folder,
        episodes=episodes,
        seed=seed,
        is_best=best,
        max_steps=cap,
        env=env,
        env_args=env_args or {},
        video=None if video is None else Path(video).expanduser(),
        sample=None if sample is None else coerce(fields_of(RunConfig)["sample"], sample),
        wrappers=wrappers,
        hardware=hardware,
        control_period=coerce(fields_of(RunConfig)["control_period"], control_period),
        observation_keys=coerce(fields_of(RunConfig)["observation_keys"], observation_keys or {}),
    )


@command
@closing_on_signals()
def dream(
    run: PathLike,
    *,
    out: PathLike,
    steps: int = 200,
    horizon: int | None = None,
    seed: int = 0,
    best: bool = False,
    env: EnvLike | None = None,
    quiet: bool = False,
) -> Path:
    """Writes a video of up to `steps` steps of a STORM episode, beside its model's prediction from the actions.

    The model is shown the truth every `horizon` steps: by default, the length of the rollouts that it trained on.
    """
    options = {
        "seed": coerce(fields_of(RunConfig)["seed"], seed),
        "steps": coerce(Field("steps", int, 200, Rule("", low=1, high=MAX_DREAM_STEPS)), steps),
        "horizon": coerce(Field("horizon", int, None, Rule("", low=1)), horizon),
    }
    policy = _load_module(run, best)
    path = Path(out).expanduser()
    with fixed_arithmetic(pick_threads(policy.observation_layout)):
        write_dream_video(policy, source_of_run(RunFolder(run), env, {}), path, Console(quiet=quiet), **options)
    return path


@command
def export(run: PathLike, *, out: PathLike, best: bool = False, quiet: bool = False) -> Path:
    """Writes a run's greedy policy as an ONNX model, after checking it against the original."""
    policy = _load_module(run, best)
    folder = RunFolder(run)
    for name in folder.read_outline().run.wrappers if folder.config.is_file() else ():
        if name.startswith("gymnasium.") and name.endswith(":NormalizeObservation"):  # in an older release's run
            refuse_statistics({"NormalizeObservation": "observations"})
    if folder.config.is_file() and (period := folder.read_outline().run.control_period):
        policy.describe_machine(control_period=period)  # an older policy file does not say
    path = Path(out).expanduser()
    with fixed_arithmetic(1):
        seen = (
            seen_observations(folder, policy.observation_layout, CHECKED_STEPS * max(CHECKED_BATCHES))
            if folder.config.is_file()
            else None
        )
        Console(quiet=quiet).say(export_policy(policy, path, _origin(run, best), seen))
    return path


@command
@closing_on_signals()
def record(
    source: PathLike | Callable[[Any], Any],
    *,
    out: PathLike,
    env: EnvLike | None = None,
    env_args: dict[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    successes_only: bool = False,
    append: bool = False,
    best: bool = False,
    max_episode_steps: int | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    action_mask: bool = False,
    hardware: bool = False,
    control_period: float | None = None,
    observation_keys: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Path:
    """Writes episodes as a Minari dataset, for `train(demos=...)`, and returns its folder.

    `source` is a run folder, or a scripted policy: a function from an observation to an action,
    `file.py:function`, or "expert" for an environment that has `expert_action()`.
    With `action_mask`, the masks are recorded, and given to a function that has a parameter of that name.
    With `append`, the episodes are added to any dataset at `out`, and have other seeds than those in it.
    `hardware`, `control_period` and `observation_keys` are as for `evaluate`.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    name = "" if callable(source) else os.fspath(source)
    asked = RunConfig(**with_code_named({"wrappers": wrappers, "action_mask": action_mask}))
    policy: Any
    module, settings = None, asked
    if name and (Path(name).exists() or (name != EXPERT and ":" not in name)):
        module = _load_module(name, best)
        if action_mask and module.observation_layout.mask is None:
            raise InputError(f"{name} was trained without masks, so it cannot keep to them. Leave out --action-mask.")
        policy = module
        if env is not None and Path(name).is_file():
            made = wrapped(find_env(env, env_args), asked)
        else:
            made = source_of_run(RunFolder(name), env, env_args or {}, wrappers)
            settings = dataclasses.replace(RunFolder(name).read_outline().run, eval_env="")
        made = dataclasses.replace(made, action_mask=module.observation_layout.mask is not None)
    elif env is None:
        raise InputError("A scripted policy needs an environment to act in. Name one with --env.")
    else:
        policy = source if callable(source) else None if name == EXPERT else find_function(name)
        made = wrapped(find_env(env, env_args), asked)
    given = RunConfig(control_period=control_period, observation_keys=dict(observation_keys or {}))
    made, period = fitted_to_machine(made, module, settings, hardware, given.control_period, given.observation_keys)
    folder = Path(out).expanduser()
    say = Console(quiet=quiet).say
    with fixed_arithmetic(1):
        record_episodes(
            policy,
            made,
            folder,
            episodes=episodes,
            seed=seed,
            successes_only=successes_only,
            append=append,
            max_steps=cap,
            period=period,
            say=say,
        )
    return folder


def _episode_options(episodes: Any, seed: Any, max_episode_steps: Any) -> tuple[int, int, int | None]:
    return (
        coerce(Field("episodes", int, 10, Rule("", low=1, high=1_000_000)), episodes),
        coerce(fields_of(RunConfig)["seed"], seed),
        coerce(Field("max_episode_steps", int, None, Rule("", low=1)), max_episode_steps),
    )


def _origin(run: PathLike, best: bool) -> dict[str, Any]:
    """Where the policy that `_load_module` gives comes from. A file that lies apart from its run has no run id."""
    folder = RunFolder(run)
    file = folder.path if folder.path.is_file() else folder.best_policy if best else folder.policy
    holder = RunFolder(file.parent)
    return origin_of_policy(file) | {
        "run_id": holder.identity() if file in (holder.policy, holder.best_policy) else None
    }


def _load_module(run: PathLike, best: bool) -> PolicyModule:
    """The policy in a policy file, or a run folder's latest or best one."""
    folder = RunFolder(run)
    if folder.path.is_file():
        return load_policy(folder.path)
    path = folder.best_policy if best else folder.policy
    if path.is_file():
        return load_policy_of_run(folder.path, path)
    folder.require_run()
    if best:
        raise InputError(f"{folder.path} has no best policy, as it was never evaluated. Use its latest one.")
    if folder.has_checkpoints() or not folder.has_results():
        raise InputError(f"{folder.path} has no latest policy. To write one, run: {folder.resume_command()}")
    if folder.best_policy.is_file():
        raise InputError(f"{folder.path} keeps only its best policy. Use that one: --best, or best=True in Python.")
    raise InputError(
        f"{folder.path} has neither a policy nor a checkpoint. Restore them from a copy, or train again: "
        f"reverie train --config {shlex.quote(str(folder.config))}"
    )
