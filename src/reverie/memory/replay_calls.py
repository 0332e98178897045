"""A replay memory's `add`, `sample` and `reprioritise`, as calls that a kernel makes."""

import numpy as np

from reverie.core.transition import Transition
from reverie.maths.bound import Call, bind
from reverie.memory import replay_kernels as kernels
from reverie.memory.replay import Drawn, ReplayMemory, Room


def _as_bytes(array: np.ndarray, rows: int) -> np.ndarray:
    return array.reshape(rows, -1).view(np.uint8)


class ReplayCalls:
    """Make them between `begin` and `end`, as they keep in arrays what the memory keeps in Python."""

    def __init__(self, memory: ReplayMemory) -> None:
        self.memory = memory
        self._starting = np.zeros(memory.envs, bool)
        self._largest_priority = np.ones(1)

    def begin(self) -> None:
        """Reads the memory."""
        self._starting.fill(False)
        self._starting[self.memory.starting] = True
        self._largest_priority[0] = self.memory.largest_priority

    def end(self) -> None:
        """Brings the memory up to date."""
        self.memory.starting = np.flatnonzero(self._starting).tolist()
        self.memory.largest_priority = self._largest_priority.item()

    def to_add(self, step: Transition, actions: np.ndarray) -> list[Call]:
        """For a step in which no row is idle or lost."""
        memory, everyone = self.memory, np.ones(self.memory.envs, bool)
        endings = step.terminated, step.truncated
        adding = bind(kernels.add_step, *memory.add_step.args, actions, step.reward, *endings, 1.0, 0, ~everyone)
        return [
            bind(
                kernels.begin_episodes, memory.tree, memory.heads, memory.arrays["ages"], memory.stack, self._starting
            ),
            *self._to_put(step.observation, self._starting),
            bind(kernels.power, self._largest_priority, float(memory.alpha), adding.number(-3)),
            adding,
            *self._to_put(step.next_observation, everyone),
            bind(kernels.note_endings, self._starting, *endings),
        ]

    def _to_put(self, observations: dict[str, np.ndarray], chosen: np.ndarray) -> list[Call]:
        heads = self.memory.heads
        return [
            bind(
                kernels.put_frames,
                _as_bytes(frames, len(frames)),
                heads,
                _as_bytes(observations[key], len(heads)),
                chosen,
            )
            for key, frames in self.memory.frames.items()
        ]

    def to_sample(self, uniform: np.ndarray) -> tuple[list[Call], Drawn]:
        """With the arrays that they fill. The first call's last argument is β."""
        room = Room(self.memory, len(uniform))
        rows = room.frame_rows.reshape(-1)
        taking = [
            bind(kernels.take_frames, _as_bytes(frames, len(frames)), rows, _as_bytes(room.stacks[key], len(rows)))
            for key, frames in self.memory.frames.items()
        ]
        return [bind(kernels.sample, *room.fill.args, uniform, 0.0), *taking], room.batch

    def to_reprioritise(self, rows: np.ndarray, priorities: np.ndarray) -> Call:
        """There must be a priority for each row."""
        arguments = self.memory.tree, rows, priorities, float(self.memory.alpha), self._largest_priority
        return bind(kernels.reprioritise_and_note, *arguments)
