"""What a policy carries from step to step of each episode: a frame stack, a recurrent state, a context or a plan."""

from collections.abc import Callable

import numpy as np
import torch

from reverie.agents.chunk_policy import LEFT, MID_CHUNK, PLANNED, ChunkPolicy
from reverie.agents.components.commands import COMMAND, HAS_COMMAND
from reverie.agents.policy import PolicyModule
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.backend import Backend
from reverie.compiler.inputs import Inputs, Outputs, as_tensors, prefixed, under
from reverie.core.arrays import copy_of, to_host
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating


class CarriedState(Stateful):
    """Call `push` with a step's observations, then `record` with the actions that were taken."""

    stored_keys = keys(tensors="arrays")
    transient = ("_command_before", "is_paced")

    def __init__(
        self, policy: PolicyModule, count: int, backend: Backend | None = None, *, keeps_tensors: bool = False
    ) -> None:
        """With `keeps_tensors`, all that it takes and gives are tensors on the policy's device."""
        self.policy = policy
        self.keeps_tensors = keeps_tensors
        self.count = count
        self.is_paced = False  # a policy with chunks then plans at every step, so that all steps take equally long
        self._has_chunks = isinstance(policy, ChunkPolicy)
        self.arrays: Outputs = {}
        self.inputs: Observations = {}
        self._command_before: np.ndarray | None = None
        self.functions: list[ArrayFunction] = []  # those that are on the back end
        self._backend = backend if policy.device.type == "cpu" and not keeps_tensors else None
        self.follow_policy()

    def follow_policy(self) -> None:
        """Makes room for what the policy carries now, which its command limits may have changed."""
        had_none = not self.arrays
        blank = self._delivered(self.policy.whole_memory(self.count))
        self.arrays = {name: self.arrays.get(name, array) for name, array in blank.items()}
        if had_none and self.arrays:
            self._recall = self._runner(self._recalled, self._backend, "Recalling earlier steps")
            self._remember = self._runner(self._remembered, self._backend, "Remembering a step")

    def _delivered(self, tensors: Tensors) -> Outputs:
        return {name: tensor if self.keeps_tensors else to_host(tensor) for name, tensor in tensors.items()}  # type: ignore[misc]

    def _runner(
        self, function: Callable[[Tensors], Tensors], backend: Backend | None, label: str
    ) -> Callable[[Inputs], Outputs]:
        def eagerly(inputs: Inputs) -> Outputs:
            return self._delivered(function(as_tensors(inputs, self.policy.device)))

        if not backend:
            return eagerly
        self.functions.append(backend.function(function, label))
        return self.functions[-1]

    @torch.no_grad()
    def _recalled(self, inputs: Tensors) -> Tensors:
        with evaluating(self.policy):
            return self.policy.inputs_at(under("now", inputs), under("memory", inputs))

    @torch.no_grad()
    def _remembered(self, inputs: Tensors) -> Tensors:
        with evaluating(self.policy):
            return self.policy.memory_after(under("inputs", inputs), inputs["actions"])

    def peek(self, observations: Observations, memory: Observations | None = None) -> Observations:
        """The policy's inputs, if these observations came next: after its own state, or after this `memory`."""
        if not self.arrays:
            return observations
        inputs = self._recall(
            prefixed("now", observations)
            | prefixed("memory", {name: (memory or self.arrays)[name] for name in self.arrays})
        )
        return {name: copy_of(array) for name, array in inputs.items()}

    def push(self, observations: Observations) -> Observations:
        """The policy's inputs for this step."""
        self.inputs = self.peek(observations)
        if self._command_before is not None:
            self.inputs |= {COMMAND: self._command_before, HAS_COMMAND: np.ones(self.count, bool)}
            self._command_before = None
        if self._has_chunks and not self.is_paced and self.inputs[LEFT].all():
            self.inputs[MID_CHUNK] = self.inputs[LEFT]
        return self.inputs

    def command(self, generator: np.random.Generator | None = None) -> np.ndarray:
        """The policy's greedy commands for the step that was pushed, or with a generator sampled ones."""
        commands, planned = self.policy.decide(as_tensors(self.inputs, self.policy.device), generator)
        self.inputs = self.inputs | self._delivered(planned)
        return to_host(commands)

    def take_plan(self, notes: Outputs) -> None:
        """Keeps the plan among the notes of `choose`, for the step that was pushed."""
        if not self._has_chunks:
            return
        if LEFT not in notes:
            raise InputError("With a ChunkPolicy, choose must return the notes that policy.follow gives.")
        self.inputs |= {name: copy_of(notes[name]) for name in PLANNED}

    def go_on_from(self, other: "CarriedState") -> None:
        """The next push is limited by the other's latest command, even if it begins an episode for this one."""
        if COMMAND in other.arrays:
            self._command_before = other.arrays[COMMAND].copy()

    def after(self, inputs: Observations, actions: np.ndarray) -> Observations:
        """The state that these actions would leave. The next call may reuse the arrays."""
        return self._remember(prefixed("inputs", inputs) | {"actions": actions}) if self.arrays else {}

    def record(self, actions: np.ndarray) -> Observations:
        """Moves on past the step that was pushed. Returns the state, in arrays that `restart` leaves alone."""
        if not self.arrays:
            return {}
        memory = self.after(self.inputs, actions)
        for name, array in memory.items():
            self.arrays[name][...] = array
        return memory

    def amend(self, commands: np.ndarray) -> None:
        """These were executed last, in place of those that were recorded. Before any step, they limit the first."""
        if self.inputs:
            self.record(commands)
        elif COMMAND in self.arrays:
            self._command_before = commands

    def begin_anew(self) -> None:
        """As before its first step."""
        self.restart(slice(None))
        self.inputs, self._command_before = {}, None

    def restart(self, which: np.ndarray | int | slice) -> None:
        """The next observation of these environments begins an episode."""
        for array in self.arrays.values():
            array[which] = 0
