"""The memories of an off-policy agent: its own steps, and demonstrations. Each brings the clock of its updates."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from reverie.agents.components.batch import Batch
from reverie.agents.components.component import Component, Step
from reverie.agents.components.corrections import Corrections
from reverie.agents.components.hindsight import Hindsight
from reverie.agents.components.normaliser_fit import NormaliserFit
from reverie.agents.components.plans import CannotPlan, PlannedBatch, Reaction
from reverie.agents.components.update_clock import UpdateClock
from reverie.compiler.inputs import prefixed, under
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State, keys
from reverie.maths.bound import Call
from reverie.memory.replay import Drawn, ReplayMemory, warm_up_replay
from reverie.memory.replay_calls import ReplayCalls
from reverie.memory.sequences import Windows, draw_contexts, draw_windows
from reverie.nn.encoders import join_batches

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

DEMONSTRATED = "demonstrated"
_OWN_COLUMNS = ("observation", "next_observation", "action", "returns", "discounts", "weights", DEMONSTRATED)


def _columns_in(drawn: Drawn) -> dict[str, Any]:
    found = prefixed("observation", drawn.observations) | prefixed("next_observation", drawn.next_observations)
    return found | {
        "action": drawn.actions,
        "returns": drawn.returns,
        "discounts": drawn.discounts,
        "weights": drawn.weights,
    }


class _Memories(Component):
    """Its agent's config is a `ReplayConfig`."""

    stored_keys = keys("memory", "demos", "clock")
    needs_demo_rewards = True
    memory: ReplayMemory
    demos: ReplayMemory | None

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self.clock = UpdateClock(agent, self.can_sample)

    def can_sample(self) -> bool:
        """Whether any of the agent's own steps can be drawn."""
        return self.memory.can_sample

    def warm_up(self) -> None:
        """The memory's kernels."""
        warm_up_replay(self.agent.setup.observations)

    def abandon(self, env: int, observations: Observations) -> None:
        """Its latest step becomes a truncation."""
        self.memory.abandon(env)

    def _shares(self, own: int, demonstrated: int) -> list[tuple[ReplayMemory, int]]:
        """Before the agent has steps of its own, every row is a demonstration's."""
        if self.demos is None:
            return [(self.memory, own)]
        if not self.memory.can_sample:
            return [(self.demos, own + demonstrated)]
        return [(memory, rows) for memory, rows in ((self.memory, own), (self.demos, demonstrated)) if rows]


class Replay(_Memories):
    """Single steps with n-step returns, for a `TransitionConfig`. It also fits the policy's normaliser, relabels goals
    with `hindsight`, and takes an operator's corrections for demonstrations.
    """

    stored_keys = keys("normaliser_fit", "hindsight", "corrections")
    reads_next_masks = True

    def __init__(
        self,
        agent: "Algorithm",
        *,
        notes: Mapping[str, int] | Sequence[str] = (),
        demonstrations: Literal["apart", "mixed", "both"] = "apart",
        priority_alpha: float = 0.0,
        encode: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """`notes` name those of `choose` that are kept, each as one number or with its width. A random step or a
        demonstration has zeros there. Demonstrations get a memory `apart`, which is never overwritten, or are `mixed`
        with the agent's steps, or `both`. `encode` gives the rows that are stored in place of actions.
        """
        super().__init__(agent)
        config, setup = agent.config, agent.setup
        self.placement = demonstrations
        self.encode = encode or (lambda actions: actions)
        self.action_width = self.encode(np.zeros((1, setup.actions.size), np.float32)).shape[1]
        widths = dict(notes) if isinstance(notes, Mapping) else dict.fromkeys(notes, 0)
        self._note_shapes = {name: (width,) if width else () for name, width in widths.items()}
        for name in (*widths, *agent.info_keys):
            if name in _OWN_COLUMNS or (name in widths and name in agent.info_keys):
                raise InputError(f"A replay has another column called {name}. Give the note or the key another name.")
        widths |= dict.fromkeys([*agent.info_keys, *[DEMONSTRATED] * (demonstrations == "both")], 0)
        self.columns: dict[str, Any] = {}  # each one's place in a stored row, after the action
        self.width = self.action_width
        for name, width in widths.items():
            self.columns[name] = slice(self.width, self.width + width) if width else self.width
            self.width += width or 1
        self.memory = self._new_memory(config.buffer_size, setup.num_envs, priority_alpha)
        self.demos = None  # in a run without demonstrations, the first correction makes it
        if setup.has_demos and demonstrations != "mixed":
            self.demos = self._new_memory(config.demo_buffer_size, 1)
        self.hindsight = Hindsight(agent) if config.hindsight else None
        self.normaliser_fit = NormaliserFit(agent)
        self.corrections = None if demonstrations == "mixed" else Corrections(self)
        self._drawn_rows = np.zeros(0, np.int64)
        self._is_encoded = encode is not None
        self._calls = ReplayCalls(self.memory)

    def _new_memory(self, capacity: int, envs: int, alpha: float = 0.0) -> ReplayMemory:
        config, setup = self.agent.config, self.agent.setup
        windows = {"stack": config.frame_stack, "n_steps": config.n_steps, "gamma": config.gamma}
        sizes = {"action_size": self.width, "capacity": capacity, "envs": envs}
        return ReplayMemory(setup.observations, **sizes, **windows, alpha=alpha, device=setup.device)

    def memory_of_demos(self) -> ReplayMemory:
        """Made now, if the run began without demonstrations."""
        config = self.agent.config
        self.demos = self.demos or self._new_memory(min(config.demo_buffer_size, config.buffer_size), 1)
        return self.demos

    def set_state(self, state: State) -> None:
        """Corrections may have made a memory of demonstrations."""
        if state.get("demos"):
            self.memory_of_demos()
        super().set_state(state)

    def _rows(self, actions: np.ndarray, columns: Mapping[str, Any]) -> np.ndarray:
        if not self.columns:
            return self.encode(actions)
        rows = np.zeros((len(actions), self.width), np.float32)
        rows[:, : self.action_width] = self.encode(actions)
        for name in self.columns.keys() & columns.keys():
            rows[:, self.columns[name]] = columns[name]
        return rows

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Into the memories that they belong in."""
        stored = [dataclasses.replace(each, actions=self._rows(each.actions, {DEMONSTRATED: 1})) for each in episodes]
        if self.placement != "apart":
            self.memory.preload(stored, "buffer_size")
        if self.demos:
            self.demos.preload(stored, "demo_buffer_size")

    def store(self, step: Step) -> None:
        """Adds the step, with the rewards that are to be learned from."""
        transition = step.transition
        corrections = self.corrections
        if corrections and not (transition.corrected or corrections.is_open):
            corrections = None
        if corrections and corrections.end_those_not_in(transition.corrected):  # the range is another now
            step.action = self.agent.acting.own_actions(step.command, step.inputs)
        columns = self._columns_of(step) if self.columns else step.notes
        self.memory.add(transition, self._rows(step.action, columns), step.reward)
        if corrections:
            corrections.add(step)

    def begin_stretch(self) -> int:
        """A kernel can fill and sample only a plain memory of vectors."""
        memory, layout = self.memory, self.agent.setup.observations
        has_extras = (
            self.columns or self.demos or self.hindsight or self._is_encoded or memory is not self._calls.memory
        )
        if has_extras or layout.images or (layout.mask and memory.stack > 1) or not memory.can_sample:
            return 0
        self._calls.begin()
        return super().begin_stretch()

    def _calls_to_store(self, step: Step) -> list[Call]:
        return self._calls.to_add(step.transition, step.action)

    def store_stretch(self, steps: Step) -> None:
        """The kernel has added them."""
        self._calls.end()

    def _plan_sample(self, size: int | None = None) -> PlannedBatch:
        uniform = np.zeros(self.agent.config.batch_size if size is None else size)
        calls, drawn = self._calls.to_sample(uniform)
        return PlannedBatch(_columns_in(drawn), calls, uniform, calls[0].number(-1), drawn.rows)

    def _plan_reprioritise(self, priorities: np.ndarray, batch: PlannedBatch) -> Reaction:
        if np.shape(priorities) != batch.rows.shape or priorities.dtype.kind != "f":
            raise CannotPlan
        return Reaction([self._calls.to_reprioritise(batch.rows, priorities)])

    def _columns_of(self, step: Step) -> dict[str, Any]:
        for name, shape in () if step.is_random else self._note_shapes.items():
            if name not in step.notes:
                raise InputError(f"The replay keeps the note '{name}', which choose does not give.")
            if (given := step.notes[name].shape[1:]) != shape:
                raise InputError(
                    f"The replay keeps the note '{name}' with shape {shape} for each environment, but choose gives "
                    f"{given}. Give a row of numbers its width, as in notes={{'{name}': 3}}."
                )
        corrected = step.transition.corrected
        is_corrected = np.isin(np.arange(len(step.reward)), corrected) if corrected else 0
        return {**step.notes, **step.transition.info, DEMONSTRATED: is_corrected}

    def abandon(self, env: int, observations: Observations) -> None:
        """Any correction ends with it."""
        if self.corrections:
            self.corrections.end(env)
        super().abandon(env, observations)

    def sample(self, size: int | None = None, demo_size: int | None = None, *, beta: float = 0.0) -> Batch:
        """`size` rows, by default `batch_size`. Half are demonstrations, or `demo_size` more are, if there are any.

        The batch has `observation`, `action`, `returns` (the discounted rewards of up to n steps), `discounts` (γⁿ,
        or 0 after a termination), `next_observation`, `weights` (for priorities, to the power `beta`), and the first
        step's notes and info. With demonstrations, `demonstrated` is 1 or 0.
        """
        size = self.agent.config.batch_size if size is None else size
        if demo_size is None:
            size, demo_size = (size - size // 2, size // 2) if self.demos else (size, 0)
        parts = [self._draw(memory, rows, beta) for memory, rows in self._shares(size, demo_size)]
        columns = join_batches(parts, self.agent.setup.device)
        if self.agent.setup.observations.images:
            self.agent.fit_pixels(under("observation", columns))
        return Batch(columns, self.agent.setup.device)

    def _draw(self, memory: ReplayMemory, rows: int, beta: float) -> dict[str, Any]:
        drawn = memory.sample(self.agent.generator.random(rows), beta)
        if memory is self.memory:
            self._drawn_rows = drawn.rows
        if self.hindsight:
            self.hindsight.relabel(drawn, memory)
        found = _columns_in(drawn)
        if self.columns:
            found |= {name: drawn.actions[:, place] for name, place in self.columns.items()}
            found["action"] = drawn.actions[:, : self.action_width]
        if not self.demos:
            found.pop(DEMONSTRATED, None)
        elif DEMONSTRATED not in found:
            found[DEMONSTRATED] = np.full(rows, memory is self.demos, np.float32)
        return found | self.more_columns(memory, drawn)

    def more_columns(self, memory: ReplayMemory, drawn: Drawn) -> dict[str, Any]:
        """Those that a subclass adds to the rows that were drawn from this memory."""
        return {}

    def reprioritise(self, priorities: np.ndarray) -> None:
        """Gives the agent's own rows of the latest batch these priorities."""
        rows = self._drawn_rows
        self.memory.reprioritise(rows, np.asarray(priorities[: len(rows)], np.float64))

    def demonstrate_latest(self, env: int, steps: int) -> None:
        """The episode of so many steps that has just ended there joins the demonstrations."""
        if DEMONSTRATED in self.columns:
            self.memory.flag_latest(env, steps)
        self.memory_of_demos().add_episode(self.memory.latest(env, steps))


class SequenceReplay(_Memories):
    """Runs of consecutive steps, for a `ReplayConfig`. Demonstrations have a memory of their own."""

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        for name in {*Windows._fields, "length", *agent.setup.observations.arrays} & {*agent.info_keys}:
            raise InputError(f"A replay has another column called {name}. Give the key another name.")
        self.memory = self._new_memory(agent.config.buffer_size, agent.setup.num_envs)
        self.demos = self._new_memory(agent.config.demo_buffer_size, 1) if agent.setup.has_demos else None

    def _new_memory(self, capacity: int, envs: int) -> ReplayMemory:
        setup = self.agent.setup
        single_steps: dict[str, Any] = {"stack": 1, "n_steps": 1, "gamma": 1.0, "alpha": 0.0}
        sizes = {"action_size": setup.actions.size + len(self.agent.info_keys), "capacity": capacity, "envs": envs}
        return ReplayMemory(setup.observations, **sizes, **single_steps, device=setup.device)

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """They are never overwritten."""
        assert self.demos
        blanks = ((0, 0), (0, len(self.agent.info_keys)))
        stored = [dataclasses.replace(each, actions=np.pad(each.actions, blanks)) for each in episodes]
        self.demos.preload(stored, "demo_buffer_size")

    def store(self, step: Step) -> None:
        """Adds the step, with the rewards that are to be learned from. The info's numbers follow its action."""
        info = [step.transition.info[key] for key in self.agent.info_keys]
        self.memory.add(step.transition, np.column_stack([step.action, *info]) if info else step.action, step.reward)

    def _with_info_apart(self, drawn: dict[str, Any]) -> dict[str, Any]:
        size, rows = self.agent.setup.actions.size, drawn["actions"]
        info = {key: rows[..., size + index] for index, key in enumerate(self.agent.info_keys)}
        return drawn | info | {"actions": rows[..., :size]} if info else drawn

    def windows(self, length: int, size: int, demo_size: int) -> dict[str, Any]:
        """The fields of `memory.sequences.Windows`, with the observations' keys and the `info_keys` among them."""
        parts = []
        for memory, rows in self._shares(size, demo_size):
            fields = draw_windows(memory, self.agent.generator.random(rows), length)._asdict()
            parts.append(self._with_info_apart(fields.pop("observations") | fields))
        windows = join_batches(parts, self.agent.setup.device)
        self.agent.fit_pixels(windows)
        return windows

    def contexts(self, length: int, size: int, demo_size: int, *, rewarded_share: float = 0.0) -> dict[str, Any]:
        """Observations with up to `length` earlier steps, as `memory.sequences.draw_contexts` gives them."""
        shares, generator = self._shares(size, demo_size), self.agent.generator
        parts = [draw_contexts(memory, generator.random(rows), length, rewarded_share) for memory, rows in shares]
        return join_batches(list(map(self._with_info_apart, parts)), self.agent.setup.device)
