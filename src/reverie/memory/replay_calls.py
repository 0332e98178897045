"""A replay memory's `add` and `sample`, as calls that a kernel makes."""

import numpy as np

from reverie.core.transition import Transition
from reverie.maths.bound import Call, bind
from reverie.memory import replay_kernels as kernels
from reverie.memory.replay import Drawn, ReplayMemory, Room


def _as_bytes(array: np.ndarray, rows: int) -> np.ndarray:
    return array.reshape(rows, -1).view(np.uint8)


def calls_to_add(memory: ReplayMemory, step: Transition, actions: np.ndarray, starting: np.ndarray) -> list[Call]:
    """For a memory without priorities, and a step in which no row is idle or lost. `starting` stands for its list."""
    everyone, ages = np.ones(memory.envs, bool), memory.arrays["ages"]

    def put(observations: dict[str, np.ndarray], chosen: np.ndarray) -> list[Call]:
        return [
            bind(
                kernels.put_frames,
                _as_bytes(frames, len(ages)),
                memory.heads,
                _as_bytes(observations[key], memory.envs),
                chosen,
            )
            for key, frames in memory.frames.items()
        ]

    endings = step.terminated, step.truncated
    return [
        bind(kernels.begin_episodes, memory.tree, memory.heads, ages, memory.stack, starting),
        *put(step.observation, starting),
        bind(kernels.add_step, *memory.add_step.args, actions, step.reward, *endings, 1.0, 0, ~everyone),
        *put(step.next_observation, everyone),
        bind(kernels.note_endings, starting, *endings),
    ]


def calls_to_sample(memory: ReplayMemory, uniform: np.ndarray) -> tuple[list[Call], Drawn]:
    """Likewise without priorities. With the arrays that they fill."""
    room, stored = Room(memory, len(uniform)), len(memory.arrays["ages"])
    rows = room.frame_rows.reshape(-1)
    taking = [
        bind(kernels.take_frames, _as_bytes(frames, stored), rows, _as_bytes(room.stacks[key], len(rows)))
        for key, frames in memory.frames.items()
    ]
    return [bind(kernels.sample, *room.fill.args, uniform, 0.0), *taking], room.batch
