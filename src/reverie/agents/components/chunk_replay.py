"""A replay whose rows also have the actions that followed them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reverie.agents.components.replay import Replay
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.observations import VECTOR
from reverie.memory.replay import Drawn, ReplayMemory
from reverie.memory.sequences import rows_ahead

_LEAST_WHOLE_SHARE = 0.02  # of the demonstrated steps, those that `play` actions are known from


class ChunkReplay(Replay):
    """For a `ChunkConfig`. A chunk may start at any step, and a batch has two more columns:

    `chunk`, [batch, chunk, action size]: the actions from that step on, as `ChunkPolicy.plan` gives them
    `known`, [batch, chunk]: 1, or 0 past the episode's end or its latest step, where the last action is repeated
    """

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Refuses clips so short that a plan's later actions would be played, but never learned.

        A task that ends that soon has no use for them.
        """
        lengths, play = np.array([len(each.actions) for each in episodes]), self.agent.config.play
        is_clip = np.array([not each.terminated for each in episodes])
        shares = [(lengths - ahead * is_clip).clip(min=0).sum() / lengths.sum() for ahead in range(play)]
        if (fitting := sum(share >= _LEAST_WHOLE_SHARE for share in shares)) < play:
            raise InputError(
                f"play is {play}, but the demonstrations' episodes are mostly shorter, so that many actions in a row "
                f"cannot be learned. Give --chunk {fitting} --play {fitting}, or whole episodes in order."
            )
        super().take_demonstrations(episodes)

    def more_columns(self, memory: ReplayMemory, drawn: Drawn) -> dict[str, Any]:
        """The chunks."""
        rows, known = rows_ahead(memory, drawn.rows, self.agent.config.chunk)
        chunks = self._chunks(memory.arrays["actions"], memory.frames.get(VECTOR), rows)
        return {"chunk": chunks, "known": known.astype(np.float32)}

    def chunks_of(self, episode: Demonstration) -> np.ndarray:
        """The chunk at each of its steps."""
        steps = np.arange(len(episode.actions))
        rows = np.minimum(steps[:, None] + np.arange(self.agent.config.chunk), steps[-1])
        return self._chunks(episode.actions, episode.observations.get(VECTOR), rows)

    def _chunks(self, actions: np.ndarray, vectors: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
        """A stored action is relative to its own step's pose, but a plan knows only the first of those."""
        commands = self.agent.policy.commands
        chunks = actions[rows, : self.action_width]
        if vectors is None or not commands.is_relative:
            return chunks
        now = commands.arrays()
        poses = vectors[rows[..., None], now["pose_column"]]
        return chunks + (poses - poses[:, :1]) * (2 * now["pose_gain"] / (now["own_high"] - now["own_low"]))
