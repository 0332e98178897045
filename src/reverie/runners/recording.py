"""Records episodes of a trained or scripted policy as demonstrations."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.actions import BadAction
from reverie.core.errors import InputError, ReverieError, RunError, describe
from reverie.core.masks import MASK
from reverie.core.observations import BadObservation, checked_leaf
from reverie.core.seeds import derive_seed
from reverie.core.signals import StopRequest, Terminated
from reverie.core.spaces import Space, leaves, map_leaves
from reverie.data.fit import Episode
from reverie.data.write import DatasetWriter, require_writer
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.generators import seeded_globals
from reverie.envs.info import counts_as_success
from reverie.envs.source import EnvSource
from reverie.envs.watchdog import Supervision, Watchdog
from reverie.runners.evaluation import step_cap
from reverie.runs.files import writing

EXPERT = "expert"
ATTEMPTS_PER_SUCCESS = 20


def record_episodes(
    policy: Callable[[Any], Any] | None,
    origin: str,
    source: EnvSource,
    out: Path,
    *,
    episodes: int,
    seed: int,
    successes_only: bool,
    max_steps: int | None,
    say: Callable[[str], None],
) -> None:
    """Plays episodes and writes them as a Minari dataset, each as soon as it ends.

    With no `policy`, the environment's own `expert_action` acts.
    """
    require_writer()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Choose another out: recordings are never overwritten.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(derive_seed(seed, "globals")))
        watchdog = stack.enter_context(contextlib.closing(Watchdog(Supervision())))
        env = stack.enter_context(contextlib.closing(CheckedEnv(source)))
        policy = policy or _expert_of(env, source)
        cap = step_cap(max_steps, env.info)
        writer = None
        successes = 0
        returns: list[float] = []
        for attempt in range(episodes * (ATTEMPTS_PER_SUCCESS if successes_only else 1)):
            episode_seed = derive_seed(seed, "record", attempt)
            try:
                episode, success = _play(policy, env, watchdog, episode_seed, cap)
            except (Terminated, KeyboardInterrupt):
                say(f"Stopped. {_kept(returns, out)}")
                raise
            except (Misbehaviour, BadAction) as error:
                raise RunError(
                    f"Episode {attempt} (seed {episode_seed}) failed: {error}. {_kept(returns, out)}"
                ) from error
            if success or not successes_only:
                stop = StopRequest()  # a signal in the middle of a write would damage the whole dataset
                with stop.listening(), writing(out):
                    if writer is None:
                        description = f"{origin} on {source.name} {source.args}"
                        writer = DatasetWriter(out, env.info.observation_space, env.info.action_space, description)
                    writer.add(episode, episode_seed)
                returns.append(episode.rewards.sum())
                successes += success
                if stop.signal:
                    say(f"Stopped. {_kept(returns, out)}")
                    stop.pass_on()
            if len(returns) == episodes:
                say(
                    f"Recorded {episodes} episodes into {out}: {successes} successes, mean return "
                    f"{np.mean(returns):.5g}, {attempt + 1 - episodes} left out."
                )
                return
    raise RunError(
        f"Only {len(returns)} of {attempt + 1} episodes succeeded. {_kept(returns, out)} A success is "
        "info['success'] or info['is_success'], or where neither is reported, a termination with a positive reward."
    )


def _kept(returns: list[float], out: Path) -> str:
    return f"The {len(returns)} recorded so far are in {out}." if returns else "Nothing was written."


def _expert_of(env: CheckedEnv, source: EnvSource) -> Callable[[Any], Any]:
    expert = getattr(getattr(env.env, "unwrapped", env.env), "expert_action", None)
    if expert is None:
        raise InputError(f"{source.name} has no scripted expert. Record from a run folder or file.py:function.")
    return lambda observation: expert()


def _play(policy: Any, env: CheckedEnv, watchdog: Watchdog, seed: int, cap: int) -> tuple[Episode, bool]:
    """What is recorded is the environment's own observations and the policy's own actions, not the agents' forms."""
    seen = env.info.observation_space
    taken = env.info.action_space
    kinds = {path: leaf.kind for path, leaf in leaves(taken)}
    scratch = env.observation_layout.zeros()
    with watchdog.watching(0, "reset()"):
        env.reset(seed, scratch)
    getattr(policy, "reset", lambda: None)()
    observations = [_copy(seen, env.observation)]
    mask_layout = env.observation_layout.mask
    masks = [scratch[MASK].copy()] if mask_layout else []
    takes_mask = mask_layout is not None and MASK in inspect.signature(policy).parameters
    actions = []
    rewards = []
    reported = None
    for step in range(cap):
        try:
            actions.append(_copy(taken, policy(env.observation, **({MASK: masks[-1].copy()} if takes_mask else {}))))
        except BadObservation as error:
            raise BadAction(f"at step {step}, {str(error).replace('observation', 'the action', 1)}") from None
        except ReverieError:
            raise
        except Exception as error:
            raise BadAction(f"at step {step}, the policy raised {describe(error)}") from error
        row = env.action_layout.encode({path: value[None] for path, value in actions[-1].items()}, first_step=step)
        if mask_layout and mask_layout.forbids(masks[-1][None], row)[0]:
            raise BadAction(f"at step {step}, the action is one that the mask forbids")
        action = map_leaves(taken, lambda path: _as_action(actions[-1][path], kinds[path]))
        with watchdog.watching(0, "step()"):
            reward, terminated, truncated, report = env.step_with(action, scratch)
        observations.append(_copy(seen, env.observation))
        rewards.append(reward)
        masks += [scratch[MASK].copy()] if mask_layout else []
        if report and report.success is not None:
            reported = reported or report.success
        if terminated or truncated:
            break
    episode = Episode(
        _stacked(observations), _stacked(actions), np.array(rewards), terminated, np.array(masks) if masks else None
    )
    return episode, counts_as_success(reported, terminated, reward)


def _copy(space: Space, value: Any) -> dict[Any, np.ndarray]:
    copies = {}
    for path, leaf in leaves(space):
        given = checked_leaf(value, path, leaf)
        cast = given.astype(leaf.dtype)
        # In the space's dtype, unless that would hide a fraction or an overflow from the checks.
        copies[path] = cast if leaf.dtype.kind == "f" or np.array_equal(cast, given) else given.copy()
    return copies


def _as_action(value: np.ndarray, kind: str) -> Any:
    return int(value) if kind == "Discrete" else value.copy()


def _stacked(steps: list[dict[Any, np.ndarray]]) -> dict[Any, np.ndarray]:
    return {path: np.stack([step[path] for step in steps]) for path in steps[0]}
