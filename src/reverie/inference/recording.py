"""Records episodes of a trained or scripted policy as demonstrations."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.core.errors import InputError, ReverieError, RunError, describe
from reverie.core.masks import MASK
from reverie.core.seeds import derive_seed
from reverie.core.signals import StopRequest, Terminated
from reverie.core.transition import Transition
from reverie.data.write import DatasetWriter, Recording, copy_parts, require_writable
from reverie.envs.info import counts_as_success
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvSource
from reverie.inference.episodes import EpisodePlayer, Period
from reverie.inference.evaluation import player_for
from reverie.storage.files import writing

EXPERT = "expert"
ATTEMPTS_PER_SUCCESS = 20


def record_episodes(
    policy: PolicyModule | Callable[..., Any] | None,
    source: EnvSource,
    out: Path,
    *,
    episodes: int,
    seed: int,
    successes_only: bool,
    append: bool,
    max_steps: int | None,
    period: Period,
    say: Callable[[str], None],
) -> None:
    """Plays episodes and writes them as a Minari dataset, each as soon as it ends.

    With no `policy`, the environment's own `expert_action` acts.
    """
    require_writable(out, append=append)
    origin = f"a {'trained' if isinstance(policy, PolicyModule) else 'scripted'} policy on {source.name} {source.args}"
    with EnvPool(source, 1, seed=seed) as pool, player_for(policy or _expert_of(pool), pool, seed) as player:
        playing = EpisodePlayer(player, pool, max_steps=max_steps, period=period)
        writer = DatasetWriter(out, pool.info.observation_space, pool.info.action_space, origin, playing.period)
        successes = 0
        returns: list[float] = []
        attempts = range(episodes * (ATTEMPTS_PER_SUCCESS if successes_only else 1))
        for attempt, episode_seed in zip(attempts, _unused_seeds(seed, writer.seeds()), strict=False):
            try:
                episode, success = _record(playing, pool, episode_seed)
            except (Terminated, KeyboardInterrupt):
                say(f"Stopped. {_kept(returns, out)}")
                raise
            except Exception as error:
                cause = (
                    str(error).rstrip(".")
                    if isinstance(error, ReverieError)
                    else f"the policy raised {describe(error)}"
                )
                where = f"Episode {attempt} (seed {episode_seed}) failed at step {pool.episode(0).length}"
                raise RunError(f"{where}: {getattr(error, 'cause', cause)}. {_kept(returns, out)}") from error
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


def _expert_of(pool: Any) -> Callable[[Any], Any]:
    env = pool.envs[0].env
    expert = getattr(getattr(env, "unwrapped", env), "expert_action", None)
    if expert is None:
        raise InputError(f"{pool.source.name} has no scripted expert. Record from a run folder or file.py:function.")
    return lambda observation: expert()


def _record(playing: EpisodePlayer, pool: Any, seed: int) -> tuple[Recording, bool]:
    """Records the environment's own observations and the actions that it executed, not the agents' forms."""
    recordings: list[Recording] = []

    def note(transition: Transition | None) -> None:
        seen = copy_parts(pool.info.observation_space, pool.envs[0].observation)
        mask = pool.observations[MASK][0] if MASK in pool.observations else None
        if transition is None:
            recordings.append(Recording(seen, mask, seed))
            return
        taken = copy_parts(pool.info.action_space, pool.action_layout.decode(transition.action[0]))
        recordings[0].add(taken, float(transition.reward[0]), seen, mask, bool(transition.terminated[0]))

    (episode,) = playing.play([seed], note)
    (recording,) = recordings
    return recording, counts_as_success(episode.success, recording.terminated, recording.rewards[-1])
