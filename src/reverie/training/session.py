"""One agent's life: it is built from a plan, given its head start, saved into a run folder and restored from one."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from reverie.agents.base import Algorithm
from reverie.agents.building import make_agent
from reverie.agents.components.command_limits import CommandSettings, describe_commands
from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.agents.setup import Setup
from reverie.compiler.function import StaleTrace
from reverie.core.actions import ActionLayout
from reverie.core.console import Console
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, diverged
from reverie.core.goals import Goals
from reverie.core.observations import ObservationLayout
from reverie.core.pairing import parts_of
from reverie.core.spaces import Space, space_to_json
from reverie.core.state import State, StateMismatch
from reverie.data.fit import Fitter, Wishes
from reverie.data.metadata import read_rate
from reverie.data.read import read_demonstrations
from reverie.data.survey import declares_actions
from reverie.distributed.process import fixed_arithmetic, pick_device, pick_threads, share_a_gpu
from reverie.distributed.ranks import ALONE, Ranks
from reverie.envs.families.known import adapter_of_stored
from reverie.envs.source import NO_ENV, OFFLINE
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.folder import RunFolder
from reverie.storage.inheritance import keeps_critic
from reverie.storage.migrations import migrated
from reverie.storage.plan import Plan
from reverie.storage.policy_file import save_policy, step_of_policy
from reverie.training.held_out import HeldOut
from reverie.training.inheriting import announce_parent, load_parent, pairing_for, take_moments

_RATE_TOLERANCE = 0.1


class Session:
    """`train`, `offline` and `online` each have one. Its `plan` has the settings that depend on the agent filled in."""

    def __init__(
        self,
        plan: Plan,
        observations: ObservationLayout,
        actions: ActionLayout,
        console: Console,
        *,
        is_new: bool,
        ranks: Ranks = ALONE,
        env_device: str = "",
        goals: Goals | None = None,
    ) -> None:
        """Unless it `is_new`, call `restore` next. Otherwise call `give_head_start`."""
        run = plan.run
        self.console = console
        self.is_offline = plan.env_name == OFFLINE
        self.held_out = HeldOut()
        if not (run.steps or (run.demos and plan.agent.can_pretrain) or self.is_offline):
            raise InputError("steps must be at least 1, unless ppo is only to clone demos. See also: reverie offline")
        agent_class = plan.kind.agent_class()  # first, so that the limits reach the libraries that it loads
        if run.life_loss_keeps_memory and not agent_class.takes_lost_lives:
            raise InputError("Only rainbow and storm can keep their memory past a lost life. Leave out that setting.")
        # A loop of the user's own that has to keep real time is a machine's.
        may_move_a_machine = run.hardware or self.is_offline or (run.real_time and plan.env_name == NO_ENV)
        device = pick_device(run.device, observations, env_device)
        has_parent = is_new and run.init_from
        setup = Setup(
            observations=observations,
            actions=actions,
            num_envs=run.num_envs,
            total_steps=math.ceil(run.steps / ranks.size),
            seed=run.seed,
            device=device,
            allow_compiled=run.compiled,
            precision=run.precision,
            torch_compile=run.torch_compile,
            has_demos=bool(run.demos),
            is_new=is_new,
            inherits=bool(run.init_from),
            parent=load_parent(run, observations, actions, is_offline=self.is_offline) if has_parent else None,
            parent_steps=step_of_policy(Path(run.init_from)) if has_parent else 0,
            keeps_critic=keeps_critic(plan.agent, run.init_critic),
            commands=CommandSettings(run.relative_to, run.max_change, may_move_a_machine),
            drives_a_machine=run.controls_one_machine,
            goals=goals,
            keeps_tensors=agent_class.takes_tensors and share_a_gpu(device, env_device),
            warn=(lambda _: None) if ranks.rank else functools.cache(console.warn),  # each only once
            ranks=ranks,
        )
        with fixed_arithmetic(1):
            self.agent: Agent = make_agent(agent_class, plan.agent, setup)
        self.agent.policy.describe_machine(is_hardware=run.hardware, control_period=run.control_period)
        self.plan = plan.with_run(
            threads=run.threads or pick_threads(observations, is_real_time=run.real_time),
            log_every=run.log_every or self.agent.log_every * ranks.size,
            eval_every=max(run.steps // 10, 10_000)
            if run.eval_every is None and not self.is_offline
            else run.eval_every,
        )
        self.arithmetic = fixed_arithmetic(self.plan.run.threads or 1)

    @classmethod
    def without_env(
        cls, plan: Plan, observation_space: Space, action_space: Space, console: Console, saved: State | None
    ) -> Self:
        """For an offline run or a step-by-step learner. `saved` is the checkpoint that it is to be restored from."""
        actions = ActionLayout(action_space)
        masked = actions if plan.run.action_mask else None
        pairing = pairing_for(plan.run, saved)
        order = pairing.order(ObservationLayout(observation_space, masked)) if pairing else ()
        return cls(plan, ObservationLayout(observation_space, masked, order), actions, console, is_new=saved is None)

    @property
    def backend(self) -> str:
        """The name of the back end that the agent runs on at present."""
        return self.agent.setup.backend.name

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """For each call of the agent."""
        return self.agent.setup.surroundings.entered()

    def change_settings(self, settings: dict[str, Any]) -> None:
        """Of the agent, and of the plan with it."""
        self.plan = dataclasses.replace(self.plan, agent=dataclasses.replace(self.plan.agent, **settings))
        for name, value in settings.items():
            self.agent.change_setting(name, value)

    def describe(self) -> list[str]:
        """Lines about the policy, for a run's first message."""
        policy = self.agent.policy
        lines = [*policy.describe(), str(policy.action_layout)]
        lines += describe_commands(policy.commands, policy.observation_layout, policy.action_layout)
        if counts := policy.parameter_counts():
            lines.append(
                f"{sum(counts.values()):,} parameters: " + ", ".join(f"{n:,} in {name}" for name, n in counts.items())
            )
        return lines

    # A new run

    def give_head_start(self, family: str = "", held_out: float = 0.0) -> None:
        """Hands the agent the optimiser and the demonstrations that the plan names. Both become part of its state."""
        plan, agent = self.plan, self.agent
        with self.entered():
            if plan.run.init_from:
                take_moments(plan, agent, self.console)
                announce_parent(plan, agent, self.console)
            self._settle_period()
            if self.is_offline:
                agent.policy.commands.set(has_data_bounds=not declares_actions(plan.run.demos, plan.run.demo_keys))
            if plan.run.demos:
                agent.learn_from(self.held_out.split_off(self._read_demos(family), held_out, agent))

    def _settle_period(self) -> None:
        """Demonstrations and an inherited policy mean what they did only at the rate that they were made for."""
        run, policy, parent = self.plan.run, self.agent.policy, self.agent.setup.parent
        period, whose = run.control_period, "control_period is"
        if parent:
            self._require_period_of_limits(parent, parent.machine.control_period)
        if not period and parent and parent.machine.control_period:
            period, whose = parent.machine.control_period, "the policy to start from has"
        for source in run.demos:
            fps = read_rate(source, run.demo_keys, self.plan.episodes)
            if fps and period and not math.isclose(fps * period, 1, rel_tol=_RATE_TOLERANCE):
                raise InputError(
                    f"{source} has {fps:g} steps a second, a period of {1 / fps:.4g} s, but {whose} {period:.4g} s. "
                    "The same commands would move the machine at another speed. Use one period, or record again."
                )
            if fps and not period:
                period, whose = 1 / fps, "the other demonstrations have"
        policy.describe_machine(control_period=period)
        if period and run.hardware and self.plan.env_name != NO_ENV:
            self.plan = self.plan.with_run(control_period=period)

    def _require_period_of_limits(self, policy: PolicyModule, own: float | None) -> None:
        """Limits from demonstrations are for each step, so at another period they allow another speed."""
        period = self.plan.run.control_period
        if not (self.plan.run.hardware and period and own and policy.commands.knows_a_range):
            return
        if not math.isclose(period, own, rel_tol=_RATE_TOLERANCE):
            raise InputError(
                f"The policy and its command limits come from demonstrations, for a period of {own:.4g} s, but "
                f"control_period is {period:.4g} s. The same commands would move the machine at another speed. "
                "Use that period, or record again and train a new run."
            )

    def _read_demos(self, family: str) -> list[Demonstration]:
        run, setup, console = self.plan.run, self.agent.setup, self.console
        wishes = Wishes(
            keys=run.demo_keys,
            pays_at_the_end=run.demo_rewards == "final",
            clips_actions=run.clip_demo_actions,
            needs_rewards=self.agent.needs_demo_rewards,
            machine=self.agent.policy.machine,
            adapt=adapter_of_stored(family),
        )
        fitter = Fitter(setup.observations, setup.actions, wishes)
        episodes = read_demonstrations(run.demos, fitter, self.plan.episodes)
        self.agent.policy.describe_machine(
            action_names=fitter.action_names.known, reading_names=fitter.reading_names.known
        )
        for note in sorted(fitter.notes):
            console.say(note)
        for warning in fitter.warnings():
            setup.warn(warning)
        steps = sum(len(episode.rewards) for episode in episodes)
        console.say(f"Read {len(episodes):,} demonstrations, {steps:,} steps in all, from {', '.join(run.demos)}")
        return episodes

    # Saving and restoring

    def write_plan(self, folder: RunFolder, step: int = 0) -> None:
        """Writes the run's settings."""
        setup = self.agent.setup
        folder.write_plan(self.plan, setup.device, setup.ranks.size, self.backend, step)

    def require_sound(self) -> None:
        """For before a checkpoint or a policy is written, so that a wrong one never takes a sound one's place."""
        if not all(weight.isfinite().all() for weight in self.agent.policy.parameters()):
            raise diverged("a weight")
        with self.entered():
            self.agent.setup.backend.verify()

    def get_state(self, *, with_spaces: bool) -> State:
        """A checkpoint's entries for the agent. A run without an environment needs its spaces there too."""
        self.require_sound()
        setup = self.agent.setup
        state: State = {"agent": self.agent.get_state(), "surroundings": setup.surroundings.get_state()}
        state |= {"held_out": self.held_out.get_state(), "machine": dataclasses.asdict(self.agent.policy.machine)}
        state["observation_parts"] = [list(part) for part in parts_of(setup.observations)]
        spaces = [space_to_json(layout.space) for layout in (setup.observations, setup.actions)]
        return state | {"spaces": spaces} if with_spaces else state

    @contextlib.contextmanager
    def restoring(self, saved: State, store: CheckpointStore, folder: RunFolder) -> Iterator[State]:
        """Restores the agent from what the store has loaded. The block gets it all, in today's format, for the rest."""
        agent = self.agent
        try:
            state = migrated(saved, store.loaded_version, self.plan.kind.name, agent)
            agent.set_state(state["agent"])
            agent.setup.surroundings.set_state(state["surroundings"])
            agent.setup.backend.stay_eager(folder.eager_functions())
            run = self.plan.run  # a resume may have changed these
            self._require_period_of_limits(agent.policy, state["machine"].get("control_period"))
            period = run.control_period or state["machine"].get("control_period")
            agent.policy.describe_machine(**state["machine"] | {"is_hardware": run.hardware, "control_period": period})
            if run.hardware:
                self._keep_to_known_limits(folder)
            self.held_out.restore(state["held_out"], agent)
            yield state
        except StateMismatch as error:
            raise InputError(
                f"The checkpoint does not fit {folder.config}, its agent and its environment: {error}. "
                "Undo the change to them, or train a new run."
            ) from error

    def _keep_to_known_limits(self, folder: RunFolder) -> None:
        """The run may have learned in a simulator so far."""
        agent = self.agent
        if not isinstance(agent, Algorithm):
            return
        agent.policy.commands.keep_to_known_limits()
        agent.acting.carried.follow_policy()
        if self.plan.run.demos and agent.setup.actions.continuous_size and not agent.policy.commands.is_limited:
            agent.setup.warn(
                "This run is from before command limits, so nothing holds its commands to its demonstrations. "
                f"To get them, train a new run with --init-from {folder.path} --demos PATH."
            )

    def save_policy(self, folder: RunFolder, step: int, *, as_best: bool = False) -> None:
        """Writes the run's latest policy file, or its best."""
        folder.follow()  # an evaluation or a callback may have taken long
        save_policy(folder.best_policy if as_best else folder.policy, self.plan.kind, self.agent.policy, step)


@contextlib.contextmanager
def noting_stale_traces(*folders: RunFolder) -> Iterator[None]:
    """So that a resume from these folders runs such a function eagerly."""
    try:
        yield
    except StaleTrace as error:
        for folder in folders:
            folder.note(eager=folder.eager_functions() | error.obstacles)
        raise
