"""The on-policy steps between two updates, and their minibatches."""

import itertools
import math
import types
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from reverie.agents.components.batch import Minibatches
from reverie.agents.components.component import Clock, Step
from reverie.agents.components.rewards import RolloutSteps
from reverie.compiler.inputs import prefixed, row_of, under
from reverie.core.arrays import stand_ins, to_host, without_reversal
from reverie.core.errors import InputError, suggest
from reverie.core.limits import require_memory
from reverie.core.observations import VECTOR, Observations
from reverie.core.state import State, keys
from reverie.maths.returns import linear_scan
from reverie.nn.encoders import Tensors

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

HAS_BEGUN = "has_begun"  # among a recurrent policy's inputs: false at an episode's first observation
_OWN_COLUMNS = ("observation", "action", "reward", "terminated", "truncated", "rows")


class Steps(types.SimpleNamespace):
    """A full rollout, as arrays of [steps, envs, ...]. Whatever is put on it reaches the minibatches.

    It has `observation`, `action`, `reward`, `terminated` and `truncated`, each note of `choose`, each of the agent's
    `info_keys`, and for each of the rollout's `values` its note at the state that the step reached, as `next_NAME`.
    """


class Rollout(Clock):
    """Keeps `steps` steps of every environment. Its agent learns when it is full."""

    stored_keys = keys("filled", "steps_before", "minibatch_count", "reward", "terminated", "truncated", "idle")
    has_rollouts = True

    def __init__(self, agent: "Algorithm", steps: int, values: Collection[str] = ()) -> None:
        """`values` name the notes that are bootstrapped from. For those, `choose` also sees the last observations."""
        super().__init__(agent)
        setup, inputs = agent.setup, agent.policy.stored_inputs()
        self.shape = (steps, setup.num_envs)
        self.size = steps * setup.num_envs
        row_bytes = 2 * sum(array.nbytes for array in inputs.values()) + 24 * setup.actions.size + 64
        what = f"A rollout of {steps:,} steps in {setup.num_envs:,} environments"
        require_memory(what, self.size * row_bytes, "Lower n_steps or num_envs.")
        self.values = list(values)
        self.fits_statistics = True  # of the policy's normaliser and pictures, after each update
        self.filled = 0
        self.steps_before = 0
        self.minibatch_count = 0
        self.observations = {key: self._zeros(array[None]) for key, array in inputs.items()}
        self.columns: dict[str, Any] = {}  # made when their first row comes
        self.finals: dict[str, Any] = {}  # of the state that a step reached, where the next row does not hold that
        self.reward = np.zeros(self.shape)
        self.terminated = np.zeros(self.shape, bool)
        self.truncated = np.zeros(self.shape, bool)
        self.idle = np.zeros(self.shape, bool)  # rows that are no step; each comes right after an episode's end
        self._counted: Any = slice(None)
        self._rows: Tensors = {}  # where minibatches are gathered from: the same memory each time, as traces need
        self._arrays: dict[str, np.ndarray] = {}  # the same, where NumPy can reach them
        self._has_loaded = False
        self._sequence_length = 1
        self._per_sequence: tuple[str, ...] = ()
        agent.log_every = self.size
        if 0 < setup.total_steps < self.size:
            setup.warn(
                f"steps is {setup.total_steps:,}, but the first update comes after {self.size:,} "
                "(n_steps x num_envs), so nothing will be learned."
            )

    def _zeros(self, like: Any) -> Any:
        setup = self.agent.setup
        array = np.zeros((*self.shape, *like.shape[1:]), to_host(like[:0]).dtype)
        return torch.as_tensor(array, device=setup.device) if setup.keeps_tensors else array

    def warm_up(self) -> None:
        """The kernel of GAE."""
        linear_scan(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))

    # Storing

    def store(self, step: Step) -> None:
        """Fills the next row."""
        transition = step.transition
        self._fill(self.filled, step)
        self.filled += 1
        if self.values and (self.filled == self.shape[0] or (transition.any_ended and transition.truncated.any())):
            self._note_finals(transition.next_observation, step.memory, slice(None), step)

    def begin_stretch(self) -> int:
        """The rows that are left."""
        return self.shape[0] - self.filled

    def store_stretch(self, steps: Step) -> None:
        """Fills the next rows."""
        first, count = self.filled, len(steps.reward)
        self._fill(slice(first, first + count), steps)
        has_finals = np.asarray(steps.transition.truncated.any(1))
        has_finals[-1] |= first + count == self.shape[0]
        for t in np.flatnonzero(has_finals).tolist() if self.values else ():
            self.filled = first + t + 1
            reached, memory = (row_of(arrays, t) for arrays in (steps.transition.next_observation, steps.memory))
            self._note_finals(reached, memory, slice(None), None)
        self.filled = first + count

    def _fill(self, t: int | slice, step: Step) -> None:
        transition, columns = step.transition, self.columns
        for key, array in self.observations.items():
            array[t] = step.inputs[key]
        if not columns:
            self._add_columns(step)
        columns["action"][t] = step.action
        for name, row in (step.notes | transition.info if transition.info else step.notes).items():
            if name not in columns:
                self._add_columns(step)
            columns[name][t] = row
        self.reward[t] = step.reward
        if transition.idle is not None:
            self.idle[t] = transition.idle
        if transition.any_ended:
            self.terminated[t] = transition.terminated
            self.truncated[t] = transition.truncated

    def _add_columns(self, step: Step) -> None:
        info = step.transition.info
        names = [*_OWN_COLUMNS, *(f"next_{each}" for each in self.values), *step.notes, *info]
        for name, row in {"action": step.action, **step.notes, **info}.items():
            if names.count(name) > 1:
                raise InputError(f"A rollout has another column called {name}. Give the note or the key another name.")
            if name not in self.columns:
                self.columns[name] = np.zeros(self.shape, np.float32) if name in info else self._zeros(row)

    def _note_finals(self, observations: Observations, memory: Observations, envs: Any, step: Step | None) -> None:
        acting = self.agent.acting
        notes = acting.notes_at(acting.carried.peek(observations, memory), step)
        for name in self.values:
            if name not in notes:
                raise InputError(
                    f"The rollout bootstraps from '{name}', which choose does not note.{suggest(name, self.columns)}"
                )
            if name not in self.finals:
                self.finals[name] = self._zeros(notes[name])
            self.finals[name][self.filled - 1, envs] = notes[name][envs]

    def abandon(self, env: int, observations: Observations) -> None:
        """Its latest step becomes a truncation."""
        t = self.filled - 1
        if t >= 0 and not (self.terminated[t, env] or self.truncated[t, env]):
            self.truncated[t, env] = True
            self._note_finals(observations, self.agent.acting.carried.arrays, env, None)

    # Learning

    def take_due_updates(self, most: int | None) -> int:
        """One, which cannot wait, once it is full."""
        return self.filled == self.shape[0]

    @property
    def progress(self) -> float:
        """At the rollout's start, so that a linear schedule's last update still moves."""
        return self.steps_before / max(self.agent.setup.total_steps, 1)

    def take(self) -> Steps:
        """The full rollout, with the rewards that are to be learned from."""
        self._counted = self._rows_that_count()
        if self.agent.reward_pipeline.models:
            rewards = self.agent.reward_pipeline.of_rollout(self._for_reward_models(), self.real(self.reward))
            self.reward[:] = np.where(self.idle, 0, rewards.reshape(self.shape))
        columns = {name: to_host(array) if array.ndim == 2 else array for name, array in self.columns.items()}
        for name, array in self.finals.items():
            finals = to_host(array)
            following = np.concatenate([to_host(self.columns[name])[1:], finals[-1:]])
            columns[f"next_{name}"] = np.where(
                self.truncated.reshape(*self.shape, *[1] * (finals.ndim - 2)), finals, following
            )
        endings = {"terminated": self.terminated, "truncated": self.truncated}
        return Steps(observation=dict(self.observations), reward=self.reward, **endings, **columns)

    def real(self, array: Any) -> Any:
        """[steps × envs, ...], for statistics: a real step stands in for each row that a batch spent on a reset."""
        return merge_steps(array)[self._counted]

    def _rows_that_count(self) -> np.ndarray | slice:
        """In a sequence the stand-in is an episode's first step, which clears the state as the next row does anyway."""
        idle = self.idle.reshape(-1)
        if not idle.any():
            return slice(None)
        candidates = ~idle
        if HAS_BEGUN in self.observations:
            candidates &= ~to_host(self.observations[HAS_BEGUN]).reshape(-1)
        return stand_ins(idle, candidates, self.agent.generator)

    def _for_reward_models(self) -> RolloutSteps:
        setup = self.agent.setup
        executed = to_host(self.real(self.columns["action"])).copy()
        values = executed[:, len(setup.actions.choices) :]
        values[:] = np.where(setup.actions.bounded, values.clip(-1, 1), values)
        observations = {key: to_host(self.real(self.observations[key])) for key in setup.observations.seen}
        return RolloutSteps(observations, executed, self.progress)

    def minibatches(
        self,
        steps: Steps,
        size: int,
        *,
        sequence_length: int = 1,
        per_sequence: Collection[str] = (),
        singly: bool = False,
    ) -> Iterator[Minibatches]:
        """One epoch: every row once, in minibatches of `size` rows, which come together unless `singly` is set.

        A minibatch is made of sequences of consecutive steps, as [steps × sequences] rows. Of the observation's keys
        that are `per_sequence`, it has only each sequence's first row.
        """
        self._load(steps)
        self._sequence_length = length = sequence_length
        self._per_sequence = tuple(f"observation.{key}" for key in per_sequence)
        envs, sequences = self.shape[1], self.size // length
        width = min(size // length, sequences)
        order = self.agent.generator.permutation(sequences)
        firsts = order if length == 1 else order // envs * length * envs + order % envs
        rows = firsts + envs * np.arange(length)[:, None]
        rows = rows if isinstance(self._counted, slice) else self._counted[rows]
        whole = sequences // width * width
        stacks = [rows[:, :whole].reshape(length, -1, width).swapaxes(0, 1).reshape(-1, length * width)]
        stacks += [rows[:, whole:].reshape(1, -1)] * (whole < sequences)
        for stack in (row[None] for row in itertools.chain(*stacks)) if singly else stacks:
            self.minibatch_count += len(stack)
            yield Minibatches(
                self.minibatch_count - len(stack) + 1, {"rows": np.ascontiguousarray(stack)}, self._gather
            )

    def _load(self, steps: Steps) -> None:
        flat: dict[str, Any] = {}
        for name, column in vars(steps).items():
            flat |= prefixed(name, column) if isinstance(column, dict) else {name: column}
        for name in self._rows.keys() - flat.keys():  # only an earlier rollout had it
            del self._rows[name]
            self._arrays.pop(name, None)
        for name, column in flat.items():
            if np.shape(column)[:2] != self.shape:
                raise InputError(
                    f"steps.{name} must begin with [steps, envs], here {self.shape}, not {np.shape(column)}."
                )
            is_ours = any(column is each for each in self.observations.values())
            if self._has_loaded and is_ours and name in self._rows:
                continue
            if name in self._arrays and isinstance(column, np.ndarray):  # several times quicker than PyTorch
                self._arrays[name][...] = column
                continue
            rows = torch.as_tensor(without_reversal(merge_steps(column))).detach()
            if name in self._rows:
                self._rows[name].copy_(rows)
            else:
                dtype = torch.float32 if rows.dtype == torch.float64 else rows.dtype
                self._rows[name] = rows.to(self.agent.setup.device, dtype, copy=not is_ours)
                if self._rows[name].is_cpu and self._rows[name].is_contiguous() and isinstance(column, np.ndarray):
                    self._arrays[name] = self._rows[name].numpy().reshape(column.shape)
        self._has_loaded = True

    def _gather(self, inputs: Tensors) -> Tensors:
        rows = inputs["rows"]
        firsts = rows[: len(rows) // self._sequence_length]
        return inputs | {
            name: each[firsts if name in self._per_sequence else rows] for name, each in self._rows.items()
        }

    def after_update(self) -> None:
        """Only now are the statistics fitted, so that the whole update saw the inputs that the policy acted on."""
        agent = self.agent
        if self.fits_statistics:
            agent.fit_pixels(self.observations)
            if VECTOR in self.observations and hasattr(agent.policy, "normalizer"):
                vectors = torch.as_tensor(self.real(self.observations[VECTOR]))
                agent.policy.normalizer.update(vectors, agent.setup.ranks.stack)
        self.filled = 0
        self.steps_before = agent.steps
        self._has_loaded = False
        for flags in (self.terminated, self.truncated, self.idle):
            flags.fill(False)

    def get_state(self) -> State:
        """Only the rows that are filled."""
        arrays = (
            prefixed("observations", self.observations)
            | prefixed("columns", self.columns)
            | prefixed("finals", self.finals)
        )
        return super().get_state() | {
            "arrays": [[name, to_host(array[: self.filled])] for name, array in arrays.items()]
        }

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        super().set_state({key: state[key] for key in state if key != "arrays"})
        for kind in ("observations", "columns", "finals"):
            held = getattr(self, kind)
            for name, saved in under(kind, dict(state["arrays"])).items():
                if name not in held:
                    held[name] = self._zeros(np.zeros((1, *saved.shape[2:]), saved.dtype))
                held[name][: self.filled] = saved if isinstance(held[name], np.ndarray) else torch.tensor(saved)


def minibatch_size(rollout: Rollout, count: int, sequence_length: int = 1) -> int:
    """The rows in each, where an epoch is to have `count` minibatches."""
    return sequence_length * math.ceil(rollout.size // sequence_length / count)


def merge_steps(array: Any) -> Any:
    """[steps, envs, ...] as [steps × envs, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
