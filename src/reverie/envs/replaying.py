"""Brings a pool's environments back side by side, one in each process at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from reverie.envs.checked import CheckedEnv
from reverie.envs.episode import Env, Progress, Replay, SavedEnv
from reverie.envs.workers import RemoteEnv


def replay_all(
    envs: Sequence[Env],
    saved: dict[int, SavedEnv],
    watching: Callable[[int, str], AbstractContextManager[None]],
    on_progress: Callable[[int, int], None],
) -> set[int]:
    """Replays each saved environment, and returns the indices of those that came back.

    `on_progress` is given the steps done and the steps in all, several times a second while work is left.
    """
    queues: dict[object, list[int]] = {}
    for index in saved:
        queues.setdefault(getattr(envs[index], "worker", None), []).append(index)
    replays = {index: Replay(env, saved[index]) for index, env in enumerate(envs) if isinstance(env, CheckedEnv)}
    total = sum(each.episode.length for each in saved.values())
    done: dict[int, int] = {}
    restored = set()
    while busy := [queue for queue in queues.values() if queue]:
        for index, *_ in busy:
            env = envs[index]
            if isinstance(env, RemoteEnv):
                env.worker.send([(env.slot, "replay", None if index in done else saved[index])])
        for queue in busy:
            index = queue[0]
            env = envs[index]
            with watching(index, "replay"):
                progress: Progress = env.worker.receive() if isinstance(env, RemoteEnv) else replays[index].advance()
            length = saved[index].episode.length
            done[index] = min(progress.steps, length)
            if progress.is_restored is not None:
                done[index] = length
                queue.pop(0)
            if progress.is_restored:
                restored.add(index)
        on_progress(sum(done.values()), total)
    return restored
