"""Evaluates a policy or a function after training, on a run's environment or on another."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.machine import Machine
from reverie.core.seeds import derive_seed
from reverie.core.user_code import is_same_code
from reverie.distributed.process import fixed_arithmetic, pick_threads
from reverie.envs.opening import open_envs
from reverie.envs.source import EnvLike, EnvSource, Wrapper, find_env
from reverie.inference.episodes import Period, paired
from reverie.inference.evaluation import Evaluation, can_sample, play_episodes
from reverie.inference.players import takes_mask
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.sources import with_code_named, wrapped
from reverie.storage.stored_source import source_of_run
from reverie.tools.reports.digest import Digest
from reverie.tools.video.episodes import write_episodes_video
from reverie.training.cautions import about_greedy_returns


def evaluate_policy(
    policy: PolicyModule | Callable[..., Any],
    folder: RunFolder | None,
    *,
    episodes: int,
    seed: int,
    is_best: bool,
    max_steps: int | None,
    env: EnvLike | None,
    env_args: dict[str, Any],
    video: Path | None,
    sample: bool | None,
    wrappers: Sequence[Wrapper] | None,
    hardware: bool,
    control_period: float | None,
    observation_keys: Mapping[str, Any],
) -> Evaluation:
    """See `reverie.evaluate`. `folder` is the run that the policy is of, whose settings are then the defaults."""
    module = policy if isinstance(policy, PolicyModule) else None
    if folder:
        settings = folder.read_outline().run
        source = source_of_run(folder, env, env_args, wrappers, to_evaluate=True)
    elif env is None:
        raise InputError("This policy comes with no run, so name an environment: --env, or env= in Python.")
    else:
        has_mask = module.observation_layout.mask is not None if module else takes_mask(policy)
        settings = RunConfig(**with_code_named({"wrappers": wrappers, "action_mask": has_mask}))
        source = wrapped(find_env(env, env_args), settings)
    source, period = fitted_to_machine(source, module, settings, hardware, control_period, observation_keys)
    sample = settings.sample if sample is None else sample
    if is_best or settings.stop_at_return is not None:
        seed = derive_seed(seed, "held out")  # the run's own episodes picked this policy, and would flatter it
    options: dict[str, Any] = {
        "episodes": episodes,
        "seed": seed,
        "max_steps": max_steps or settings.eval_max_steps,
        "sample": sample,
        "period": period,
    }
    console = Console()
    threads = min(settings.threads or 1, pick_threads(module.observation_layout)) if module else 0
    with fixed_arithmetic(threads) if module else contextlib.nullcontext():
        if video is not None:
            result = write_episodes_video(policy, source, video, console, **options)
        else:
            count = min(episodes, settings.num_envs) if module and not period.given else 1
            if period.given or not module:
                source = dataclasses.replace(source, plain_because="it is played one raw observation at a time")
            with open_envs(
                source, count, workers=settings.workers, seed=seed, step_timeout=settings.step_timeout
            ) as pool:
                result = play_episodes(policy, pool, **options)
    is_elsewhere = env is not None or env_args or wrappers is not None or settings.evaluates_elsewhere
    if folder and module and not (is_elsewhere or max_steps or sample):
        hint = about_greedy_returns(result.mean_return, _training_return(folder))
        if hint and can_sample(module):
            console.warn(hint)
    return result


def fitted_to_machine(
    source: EnvSource,
    module: PolicyModule | None,
    run: RunConfig,
    hardware: bool,
    control_period: float | None,
    observation_keys: Mapping[str, Any],
) -> tuple[EnvSource, Period]:
    """The environment as this policy needs it, and its period. A run's own word outranks its policy's."""
    if observation_keys and not module:
        raise InputError("observation_keys is for a trained policy, as a function gets the whole observation.")
    machine = module.machine if module else Machine()
    is_simulator = source.family is not None or (run.eval_env and is_same_code(run.eval_env, source.name))
    is_hardware = source.is_hardware or hardware or (machine.is_hardware and not is_simulator)
    source = dataclasses.replace(source, is_hardware=is_hardware)
    own = None if run.eval_env and is_simulator else run.control_period
    period = Period(control_period or own, machine.control_period)
    return paired(source, module, observation_keys) if module else source, period


def _training_return(folder: RunFolder) -> float | None:
    """The latest return in the run's table of metrics, if that can be read."""
    with contextlib.suppress(InputError, LookupError):
        latest = Digest.read(folder.metrics).last["episode_return"]
        return latest if math.isfinite(latest) else None
    return None
