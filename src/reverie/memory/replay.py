"""Off-policy memory. Each frame is stored once; stacks and n-step returns are built when sampled."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.masks import MASK
from reverie.core.observations import ObservationLayout, Observations
from reverie.core.state import Page, State, Stateful, StateMismatch, keys
from reverie.core.transition import Transition
from reverie.memory import device_frames, sum_tree
from reverie.memory import replay_kernels as kernels

PAGE_BYTES = 8 * 2**20
_STEP_ARRAYS = ("ages", "endings", "actions", "rewards")


class Drawn(NamedTuple):
    """Rows that were drawn."""

    rows: np.ndarray
    observations: dict[str, Any]  # stacked; tensors where the frames are on a GPU
    actions: np.ndarray  # [batch, action size]
    returns: np.ndarray  # Σ γᵏ rₖ over the window: n steps, or up to the episode's end
    discounts: np.ndarray  # γ to the window's length, or 0 after a termination
    next_observations: dict[str, Any]  # where the window ends
    weights: np.ndarray  # importance weights, over the batch's largest


def replay_bytes(layout: ObservationLayout, action_size: int, capacity: int) -> int:
    """When full: frames, actions, rewards, ages and endings, and at most four tree nodes a row."""
    return capacity * (layout.nbytes + 4 * action_size + 4 + 4 + 1 + 4 * 8)


class ReplayMemory(Stateful):
    """A ring for each environment. A row holds an observation and the step taken from it.

    An episode's last observation has a row of its own, which is never a window's start. A row can
    be drawn once its window is complete, and until the ring is about to overwrite its stack.
    Rows are drawn in proportion to priority^alpha, so alpha 0 is uniform.
    """

    stored_keys = keys("revisions", "heads", "starting", "largest_priority")

    def __init__(
        self,
        layout: ObservationLayout,
        *,
        action_size: int,
        capacity: int,
        envs: int,
        stack: int,
        n_steps: int,
        gamma: float,
        alpha: float,
        device: torch.device | None = None,
    ) -> None:
        smallest = envs * 2 * (n_steps + stack + 1)
        if capacity < smallest:
            raise InputError(
                f"buffer_size must be at least {smallest} for this num_envs, n_steps and frame_stack, got {capacity}."
            )
        nbytes = replay_bytes(layout, action_size, capacity)
        require_memory(f"A replay memory of {capacity:,} frames", nbytes, "Lower buffer_size.")
        self.envs = envs
        self.stack = stack
        self.n_steps = n_steps
        self.gamma = gamma
        self.alpha = alpha
        rows = capacity // envs * envs
        # The system backs zeroed arrays with memory only as they are written.
        self.frames = layout.zeros(rows)
        self.arrays: dict[str, np.ndarray] = {
            **self.frames,
            "ages": np.zeros(rows, np.int32),  # steps since the episode began, up to what any window needs
            "endings": np.zeros(rows, np.int8),
            "actions": np.zeros((rows, action_size), np.float32),
            "rewards": np.zeros(rows, np.float32),
        }
        is_copied = device is not None and layout.images and device_frames.fits(device, rows * layout.nbytes)
        self.on_device = device_frames.DeviceFrames(self.frames, device) if device and is_copied else None
        self.tree = sum_tree.new_tree(rows)
        self.page_rows = max(PAGE_BYTES // (nbytes // capacity), 1)
        self.revisions = np.zeros(math.ceil(rows / self.page_rows), np.int64)
        self.heads = np.arange(rows - envs, rows)
        self.starting = list(range(envs))  # their next observation begins an episode
        self.largest_priority = 1.0
        self._drawn: Room | None = None
        self._none_skipped = np.zeros(envs, bool)
        ages, endings, actions, rewards = (self.arrays[name] for name in _STEP_ARRAYS)
        self.add_step = functools.partial(
            kernels.add_step,
            self.tree,
            self.heads,
            ages,
            endings,
            actions,
            rewards,
            self.revisions,
            self.page_rows,
            stack,
            n_steps,
        )

    @property
    def can_sample(self) -> bool:
        """Whether any row's window is complete."""
        return bool(self.tree[1] > 0)

    def add(self, transition: Transition, actions: np.ndarray, rewards: np.ndarray) -> None:
        """Stores the transition, with these actions and rewards in place of its own."""
        skipped = self._none_skipped if transition.idle is None else transition.idle
        if transition.lost is not None:  # nothing could be bootstrapped from, so the episode ends a step sooner
            skipped = skipped | transition.lost
            for env in np.flatnonzero(transition.lost).tolist():
                self.abandon(env)
        if self.starting:
            for env in (env for env in self.starting if not skipped[env]):
                self._begin_episode(env, transition.observation, env)
            self.starting = []
        priority = self.largest_priority**self.alpha
        self.add_step(actions, rewards, transition.terminated, transition.truncated, priority, 0, skipped)
        stored: Any = slice(None) if skipped is self._none_skipped else ~skipped
        for key, frames in self.frames.items():
            frames[self.heads[stored]] = transition.next_observation[key][stored]
        if self.on_device:
            self.on_device.changed.update(self.heads.tolist())
        if transition.any_ended or skipped is not self._none_skipped:
            self.starting = np.flatnonzero(transition.restarts | skipped).tolist()

    def _begin_episode(self, env: int, observations: Observations, row: int) -> None:
        ages = self.arrays["ages"]
        kernels.claim_row(self.tree, self.heads, env, len(ages), self.stack)
        ages[self.heads[env]] = 0
        self._write_head(env, observations, row)

    def _write_head(self, env: int, observations: Observations, row: int) -> None:
        for key, frames in self.frames.items():
            frames[self.heads[env]] = observations[key][row]
        if self.on_device:
            self.on_device.changed.add(int(self.heads[env]))

    def add_episode(self, episode: Demonstration, env: int = 0, *, context: int = 0) -> None:
        """Stores a whole episode in the ring of an environment that is between episodes.

        Its first `context` steps only fill the stacks of later ones, and are never drawn.
        """
        self._begin_episode(env, episode.observations, 0)
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        terminated, truncated = is_last & episode.terminated, is_last & (not episode.terminated)
        priority = self.largest_priority**self.alpha
        for t in range(len(episode.rewards)):
            now = slice(t, t + 1)
            self.add_step(
                episode.actions[now],
                episode.rewards[now],
                terminated[now],
                truncated[now],
                priority,
                env,
                self._none_skipped,
            )
            self._write_head(env, episode.observations, t + 1)
        for row in self._latest_rows(env, len(episode.rewards))[:context]:
            sum_tree.assign(self.tree, row, 0.0)

    def preload(self, episodes: Sequence[Demonstration], size_name: str) -> None:
        """Shares episodes out among the rings, and refuses if any of them would be overwritten at once."""
        loads, rings = np.full(self.envs, self.stack), []
        for episode in episodes:
            rings.append(int(loads.argmin()))
            loads[rings[-1]] += len(episode.rewards) + 1
        if (needed := loads.max() * self.envs) > len(self.arrays["ages"]):
            raise InputError(f"{size_name} must be at least {needed} to hold these demonstrations.")
        for episode, env in zip(episodes, rings, strict=True):
            self.add_episode(episode, env)

    def _latest_rows(self, env: int, steps: int) -> np.ndarray:
        """Those of an environment's last `steps` steps that are still stored, then its head."""
        rows = len(self.arrays["ages"])
        return (self.heads[env] - self.envs * np.arange(min(steps, rows // self.envs - 1), -1, -1)) % rows

    def latest(self, env: int, steps: int) -> Demonstration:
        """A copy of the episode of `steps` steps that has just ended."""
        rows, arrays = self._latest_rows(env, steps), self.arrays
        return Demonstration(
            observations={key: frames[rows] for key, frames in self.frames.items()},
            actions=arrays["actions"][rows[:-1]],
            rewards=arrays["rewards"][rows[:-1]].astype(np.float64),
            terminated=bool(arrays["endings"][rows[-2]] == kernels.TERMINATED),
        )

    def latest_with_context(self, env: int, steps: int) -> tuple[Demonstration, int]:
        """A copy of the last `steps` steps, after those earlier ones that their stacks need, and how many those are."""
        first = self._latest_rows(env, steps)[0]
        context = min(self.stack - 1, int(self.arrays["ages"][first]))
        return self.latest(env, steps + context), context

    def rescale_actions(self, gain: np.ndarray, offset: np.ndarray) -> None:
        """Makes the first columns of every stored action `gain` times their value, plus `offset`."""
        for page in np.flatnonzero(self.revisions).tolist():
            actions = self._page(page)["actions"][:, : len(gain)]
            actions[...] = actions * gain + offset
            self.revisions[page] += 1

    def flag_latest(self, env: int, steps: int) -> None:
        """Sets the last column of that episode's actions to 1."""
        rows = self._latest_rows(env, steps)[:-1]
        self.arrays["actions"][rows, -1] = 1
        self.revisions[rows // self.page_rows] += 1

    def abandon(self, env: int) -> None:
        """Marks that environment's latest step as a truncation."""
        if env not in self.starting:
            ages = self.arrays["ages"]
            last = int(self.heads[env] - self.envs) % len(ages)
            if self.arrays["endings"][last] == kernels.GOES_ON:  # a lost life stays a termination
                self.arrays["endings"][last] = kernels.TRUNCATED
            self.revisions[last // self.page_rows] += 1
            priority = self.largest_priority**self.alpha
            kernels.release_rows(self.tree, ages, last, self.envs, self.n_steps, True, priority)
            self.starting.append(env)

    def sample(self, uniform: np.ndarray, beta: float) -> Drawn:
        """One row from each of `len(uniform)` equal shares of the total priority. The next call reuses the batch."""
        if self._drawn is None or len(self._drawn.batch.rows) != len(uniform):
            self._drawn = Room(self, len(uniform))
        drawn = self._drawn
        drawn.fill(uniform, beta)
        if self.on_device:
            stacks = self.on_device.take(drawn.frame_rows)
            first, last = ({key: _side_by_side(key, stack[end]) for key, stack in stacks.items()} for end in (0, 1))
            return drawn.batch._replace(observations=first, next_observations=last)
        for key, frames in self.frames.items():
            frames.take(drawn.frame_rows, 0, drawn.stacks[key], "clip")
        return drawn.batch

    def frames_at(self, rows: np.ndarray) -> dict[str, Any]:
        """Single frames, from the GPU's copy if there is one."""
        return (
            self.on_device.take(rows) if self.on_device else {key: frames[rows] for key, frames in self.frames.items()}
        )

    def reprioritise(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        """Gives those rows new priorities."""
        largest = kernels.reprioritise(self.tree, rows, priorities, self.alpha)
        self.largest_priority = max(self.largest_priority, largest)

    def _page(self, number: int) -> dict[str, np.ndarray]:
        start = number * self.page_rows
        return {name: array[start : start + self.page_rows] for name, array in self.arrays.items()}

    def get_state(self) -> State:
        """The rows are in pages, so that a checkpoint writes only those that changed."""
        leaves = sum_tree.leaves_of(self.tree)[: len(self.arrays["ages"])]
        used_pages = np.flatnonzero(self.revisions).tolist()
        used_rows = (used_pages[-1] + 1) * self.page_rows if used_pages else 0
        return super().get_state() | {
            "shape": [len(leaves), self.page_rows, self.stack, self.n_steps],
            "priorities": leaves[:used_rows].astype(np.float32),
            "pages": {str(n): Page(int(self.revisions[n]), functools.partial(self._page, n)) for n in used_pages},
        }

    def set_state(self, state: State) -> None:
        """The rows of a damaged page can no longer be drawn."""
        rows = len(self.arrays["ages"])
        if state["shape"] != [rows, self.page_rows, self.stack, self.n_steps]:
            raise StateMismatch("the replay memory was saved with another buffer_size, n_steps or observation")
        self.starting = list(state["starting"])
        super().set_state({key: state[key] for key in state if key not in ("shape", "priorities", "pages")})
        leaves = sum_tree.leaves_of(self.tree)
        leaves[: len(state["priorities"])] = state["priorities"]
        reach = (self.n_steps + self.stack) * self.envs
        for number, page in state["pages"].items():
            saved, start = page.read(), int(number) * self.page_rows
            if saved:
                for name, array in self._page(int(number)).items():
                    array[...] = saved[name]
                if self.on_device:
                    self.on_device.changed.update(range(start, min(start + self.page_rows, rows)))
            else:  # lost to damage: no window or stack may touch it
                leaves[np.arange(start - reach, min(start + self.page_rows, rows) + reach) % rows] = 0
        sum_tree.rebuild(self.tree)


def _side_by_side(key: str, stacks: Any) -> Any:
    """A view of [batch, stack, ...] as policies take it. Of the masks, only the newest counts."""
    return stacks[:, -1] if key == MASK else stacks.reshape(len(stacks), -1, *stacks.shape[3:])


def warm_up_replay(layout: ObservationLayout) -> None:
    """Compiles or loads the memory's kernels, by using a scratch one."""
    scratch = ReplayMemory(layout, action_size=1, capacity=8, envs=1, stack=1, n_steps=1, gamma=1.0, alpha=0.0)
    blank, no = layout.zeros(1), np.zeros(1, bool)
    step = Transition(blank, np.zeros((1, 1), np.float32), np.zeros(1), blank, no, no)
    scratch.add(step, step.action, step.reward)
    scratch.reprioritise(scratch.sample(np.zeros(1), 0.0).rows, np.ones(1))


class Room:
    """Room for a batch. Fresh arrays would cost more, in calls and page faults, than filling them does."""

    def __init__(self, replay: ReplayMemory, size: int) -> None:
        self.frame_rows = np.zeros((2, size, replay.stack), np.int64)
        self.stacks = {
            key: np.zeros((*self.frame_rows.shape, *frames.shape[1:]), frames.dtype)
            for key, frames in replay.frames.items()
        }
        first, last = ({key: _side_by_side(key, stack[end]) for key, stack in self.stacks.items()} for end in (0, 1))
        ages, endings, actions, rewards = (replay.arrays[name] for name in _STEP_ARRAYS)
        rows, numbers = np.zeros(size, np.int64), np.zeros((3, size), np.float32)
        self.batch = Drawn(
            rows,
            first,
            np.zeros_like(actions, shape=(size, actions.shape[1])),
            numbers[0],
            numbers[1],
            last,
            numbers[2],
        )
        stored = (replay.tree, ages, endings, actions, rewards)
        out = (rows, self.frame_rows, self.batch.actions, numbers)
        self.fill = functools.partial(kernels.sample, *stored, replay.envs, replay.n_steps, replay.gamma, *out)
