"""Evaluates a policy or a function after training, on a run's environment or on another."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.seeds import derive_seed
from reverie.distributed.process import fixed_arithmetic, pick_threads
from reverie.envs.opening import open_envs
from reverie.envs.source import EnvLike, Wrapper, find_env
from reverie.inference.evaluation import Evaluation, can_sample, play_episodes, require_fit
from reverie.inference.players import takes_mask
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.sources import with_code_named, wrapped
from reverie.storage.stored_source import source_of_run
from reverie.tools.reports.digest import Digest
from reverie.tools.video.episodes import write_episodes_video
from reverie.training.cautions import about_greedy_returns, about_other_observations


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
    source = dataclasses.replace(source, is_hardware=source.is_hardware or hardware)
    sample = settings.sample if sample is None else sample
    if is_best or settings.stop_at_return is not None:
        seed = derive_seed(seed, "held out")  # the run's own episodes picked this policy, and would flatter it
    options: dict[str, Any] = {
        "episodes": episodes,
        "seed": seed,
        "max_steps": max_steps or settings.eval_max_steps,
        "sample": sample,
    }
    console = Console()
    threads = min(settings.threads or 1, pick_threads(module.observation_layout)) if module else 0
    with fixed_arithmetic(threads) if module else contextlib.nullcontext():
        if video is not None:
            result = write_episodes_video(policy, source, video, console, **options)
        else:
            count = min(episodes, settings.num_envs) if module else 1
            with open_envs(
                source, count, workers=settings.workers, seed=seed, step_timeout=settings.step_timeout
            ) as pool:
                if module:
                    require_fit(module, pool)
                    for warning in about_other_observations(module.observation_layout, pool.observation_layout):
                        console.warn(warning)
                result = play_episodes(policy, pool, **options)
    is_elsewhere = env is not None or env_args or wrappers is not None or settings.evaluates_elsewhere
    if folder and module and not (is_elsewhere or max_steps or sample):
        hint = about_greedy_returns(result.mean_return, _training_return(folder))
        if hint and can_sample(module):
            console.warn(hint)
    return result


def _training_return(folder: RunFolder) -> float | None:
    """The latest return in the run's table of metrics, if that can be read."""
    with contextlib.suppress(InputError, LookupError):
        latest = Digest.read(folder.metrics).last["episode_return"]
        return latest if math.isfinite(latest) else None
    return None
