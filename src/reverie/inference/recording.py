"""Records episodes of a trained or scripted policy as demonstrations."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.actions import BadAction
from reverie.core.errors import InputError, ReverieError, RunError, describe
from reverie.core.generators import seeded_globals
from reverie.core.masks import MASK
from reverie.core.observations import BadObservation
from reverie.core.seeds import derive_seed
from reverie.core.signals import StopRequest, Terminated
from reverie.core.spaces import leaves, map_leaves
from reverie.data.write import DatasetWriter, Recording, copy_parts, require_writable
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.info import counts_as_success
from reverie.envs.source import EnvSource
from reverie.envs.watchdog import Supervision, Watchdog
from reverie.inference.evaluation import step_cap
from reverie.inference.players import takes_mask
from reverie.storage.files import writing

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
    append: bool,
    max_steps: int | None,
    say: Callable[[str], None],
) -> None:
    """Plays episodes and writes them as a Minari dataset, each as soon as it ends.

    With no `policy`, the environment's own `expert_action` acts.
    """
    require_writable(out, append=append)
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(derive_seed(seed, "globals")))
        watchdog = stack.enter_context(contextlib.closing(Watchdog(Supervision())))
        env = stack.enter_context(contextlib.closing(CheckedEnv(source)))
        policy = policy or _expert_of(env, source)
        cap = step_cap(max_steps, env.info)
        description = f"{origin} on {source.name} {source.args}"
        writer = DatasetWriter(out, env.info.observation_space, env.info.action_space, description)
        successes = 0
        returns: list[float] = []
        attempts = range(episodes * (ATTEMPTS_PER_SUCCESS if successes_only else 1))
        for attempt, episode_seed in zip(attempts, _unused_seeds(seed, writer.seeds()), strict=False):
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
                returns.append(sum(episode.rewards))
                successes += success
                write_whole(writer, episode, on_stop=lambda: say(f"Stopped. {_kept(returns, out)}"))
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


def write_whole(writer: DatasetWriter, episode: Recording, on_stop: Callable[[], None] = lambda: None) -> None:
    """Adds an episode. A signal waits until that is done, as a broken write would damage the whole dataset."""
    stop = StopRequest()
    with stop.listening(), writing(writer.folder):
        writer.add(episode)
    if stop.signal:
        on_stop()
        stop.pass_on()


def _unused_seeds(seed: int, used: set[int | None]) -> Iterator[int]:
    """An appended episode must not repeat an earlier one."""
    every = (derive_seed(seed, "record", attempt) for attempt in itertools.count())
    return (each for each in every if each not in used)


def _kept(returns: list[float], out: Path) -> str:
    return f"The {len(returns)} recorded so far are in {out}." if returns else "Nothing was written."


def _expert_of(env: CheckedEnv, source: EnvSource) -> Callable[[Any], Any]:
    expert = getattr(getattr(env.env, "unwrapped", env.env), "expert_action", None)
    if expert is None:
        raise InputError(f"{source.name} has no scripted expert. Record from a run folder or file.py:function.")
    return lambda observation: expert()


def _play(policy: Any, env: CheckedEnv, watchdog: Watchdog, seed: int, cap: int) -> tuple[Recording, bool]:
    """What is recorded is the environment's own observations and the policy's own actions, not the agents' forms."""
    seen = env.info.observation_space
    taken = env.info.action_space
    kinds = {path: leaf.kind for path, leaf in leaves(taken)}
    scratch = env.observation_layout.zeros()
    with watchdog.watching(0, "reset()"):
        env.reset(seed, scratch)
    getattr(policy, "reset", lambda: None)()
    mask_layout = env.observation_layout.mask
    episode = Recording(copy_parts(seen, env.observation), scratch.get(MASK), seed)
    is_masked = mask_layout is not None and takes_mask(policy)
    reported = None
    for step in range(cap):
        mask = {MASK: mask_layout.flat(scratch[MASK])} if mask_layout and is_masked else {}
        try:
            parts = copy_parts(taken, policy(env.observation, **mask))
        except BadObservation as error:
            raise BadAction(f"at step {step}, {str(error).replace('observation', 'the action', 1)}") from None
        except ReverieError:
            raise
        except Exception as error:
            raise BadAction(f"at step {step}, the policy raised {describe(error)}") from error
        row = env.action_layout.encode({path: value[None] for path, value in parts.items()}, first_step=step)
        if mask_layout and mask_layout.forbids(scratch[MASK][None], row)[0]:
            raise BadAction(f"at step {step}, the action is one that the mask forbids")
        action = map_leaves(taken, {path: _as_action(value, kinds[path]) for path, value in parts.items()}.get)
        with watchdog.watching(0, "step()"):
            reward, terminated, truncated, report = env.step_with(action, scratch)
        if report and report.executed is not None:
            parts = copy_parts(taken, env.action_layout.decode(report.executed))
        episode.add(parts, reward, copy_parts(seen, env.observation), scratch.get(MASK), terminated)
        if report and report.success is not None:
            reported = reported or report.success
        if terminated or truncated:
            break
    return episode, counts_as_success(reported, terminated, reward)


def _as_action(value: np.ndarray, kind: str) -> Any:
    return int(value) if kind == "Discrete" else value.copy()
