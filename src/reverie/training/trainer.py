"""The training loop."""

import contextlib
import time

from reverie.core.errors import Halted, RunError
from reverie.envs.source import EnvSource
from reverie.envs.vector import EnvFault, EnvHang, VectorEnv
from reverie.envs.watchdog import Stall
from reverie.robot.units import require_known_start
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.training.advisor import Advisor
from reverie.training.checkpointing import Checkpointer
from reverie.training.collectors.collector import Collector
from reverie.training.collectors.hardware import HardwareCollector
from reverie.training.collectors.real_time import RealTimeCollector
from reverie.training.collectors.simulators import SimulatorCollector
from reverie.training.curriculum import Changes, Curriculum
from reverie.training.fault_budget import FaultBudget
from reverie.training.hooks import Callbacks, wandb_listener
from reverie.training.periodic_evaluation import PeriodicEvaluator
from reverie.training.schedule import Schedule
from reverie.training.session import Session, noting_stale_traces
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally, info_column, mean_over_ranks


def _collector_for(session: Session, pool: VectorEnv | None, tally: Tally, stopper: Stopper) -> Collector:
    run = session.plan.run
    if pool is None:
        return Collector(tally)
    if not run.controls_one_machine:
        return SimulatorCollector(session.agent, pool, tally, stopper, survives_faults=bool(run.max_faults))
    return (RealTimeCollector if run.real_time else HardwareCollector)(session.agent, pool, tally, stopper, run)


class Trainer:
    """Runs training in ticks, between which it logs, evaluates, checkpoints or stops.

    A tick is an epoch of pretraining, or a short stretch of steps. An offline run has no `pool`, and no steps. Every
    rank steps, learns and checkpoints. Only the first one logs, evaluates and writes policies.
    """

    def __init__(
        self,
        session: Session,
        pool: VectorEnv | None,
        evaluated: EnvSource | None,
        folder: RunFolder,
        callbacks: Callbacks,
        started: float,
    ) -> None:
        self.session = session
        self.agent = session.agent
        self.pool = pool
        self.folder = folder
        self.console = session.console
        self.callbacks = callbacks
        self.ranks = self.agent.setup.ranks
        self.tally = Tally(pool.info_sums if pool else {})
        self.schedule = Schedule(session, self.tally)
        self._stopper = Stopper(self.ranks, started, session.plan.run.time_limit)
        self._collector = _collector_for(session, pool, self.tally, self._stopper)
        self._changes = Changes(
            self.agent, self._collector.call, self.tally, "offline" if session.is_offline else "train"
        )
        self._curriculum = Curriculum(self._changes)
        self._advisor = Advisor(session, pool) if pool and not self.ranks.rank else None
        self.checkpointer = Checkpointer(session, self._collector, self._changes, folder)
        self._evaluator = PeriodicEvaluator(session, evaluated, self.tally, folder) if evaluated else None
        self._logs: Logs | None = None  # only the first rank has them
        self._is_prepared = False

    def run(self) -> None:
        """Trains until the run finishes or is stopped. Either way it ends with a checkpoint."""
        stopper, schedule = self._stopper, self.schedule
        unit = "epoch" if self.session.is_offline else "step"
        try:
            with noting_stale_traces(self.folder), contextlib.ExitStack() as stack:
                if not self.ranks.rank:
                    self._open_logs(stack)
                stack.enter_context(stopper.request.listening())
                stack.enter_context(self.console.progress(schedule.position, schedule.total, unit=unit))
                self._drive()
        except RunError as error:
            if self.checkpointer.saved_step is None or not self.folder.path.exists():
                raise
            raise (Halted if isinstance(error, Halted) else RunError)(f"{error}\n{self._what_is_kept()}") from error
        if stopper.request.signal or not schedule.is_finished():
            reason = f" {stopper.reason}" if stopper.reason else ""
            self.console.say(f"Stopped{reason}, with a checkpoint at {unit} {schedule.position}. {self._advice()}")
        stopper.pass_on()

    def _advice(self) -> str:
        return f"To go on: {self.folder.resume_command(self.ranks.size)}"

    @property
    def _saved_position(self) -> int:
        return self.checkpointer.saved_epochs if self.session.is_offline else self.checkpointer.saved_step or 0

    def _what_is_kept(self) -> str:
        unit = "epoch" if self.session.is_offline else "step"
        return f"The checkpoint at {unit} {self._saved_position} is intact. {self._advice()}"

    def _open_logs(self, stack: contextlib.ExitStack) -> None:
        plan = self.session.plan
        columns = [*map(info_column, self.pool.info_sums), *self.agent.metric_names] if self.pool else []
        self._logs = Logs(self.folder, columns, self.checkpointer.log_marks)
        stack.callback(self._logs.close)
        if plan.run.wandb:
            self._logs.listener = stack.enter_context(wandb_listener(plan, self.folder, self.console.warn))

    # Faults

    def _drive(self) -> None:
        if self.pool is None:
            self._prepare()
            return self._run_ticks()
        run = self.session.plan.run
        faults = FaultBudget(run.max_faults, self.pool, self.tally, self._stopper, self.folder, self.console)
        self.pool.watchdog.before_exit = self._save_before_exit
        self.pool.survive = faults.survive
        try:
            self._prepare()
            self._collector.drive(self._run_ticks)
        except EnvFault as fault:
            # A simulator's steps are taken again, exactly, from the last checkpoint. One made in mid-step may not be.
            steps_cannot_recur = run.restore_env == "reset" or run.max_faults or fault.is_halt
            is_saved = (isinstance(fault, EnvHang) or steps_cannot_recur) and self._save_before_fault(fault.index)
            if not (isinstance(fault, EnvHang) and is_saved and fault.signal):
                raise faults.report(fault) from fault
            self._stopper.request.adopt(fault.signal)

    def _save_before_fault(self, index: int) -> bool:
        """Checkpoints the last whole step, and returns whether it could. Several ranks can only do so together."""
        if not self._is_prepared or self.ranks.size > 1:
            return False
        self._collector.settle()
        self.checkpointer.save(self._logs, failed=index)
        return True

    def _save_before_exit(self, stall: Stall) -> None:
        if self._logs and self._logs.are_open and self._save_before_fault(stall.index):
            self.console.warn(self._what_is_kept())

    # The loop

    def _prepare(self) -> None:
        if self.checkpointer.saved_step is None or not self.schedule.is_finished():
            self._collector.begin()
        if self._advisor and not self.schedule.is_finished():
            self._advisor.before_training()
        if self.checkpointer.saved_step is None:
            if (pool := self.pool) and not self.session.plan.run.controls_one_machine:  # that is not reset yet
                require_known_start(self.agent.policy, pool.observation_layout, pool.action_layout, pool.observations)
            self.checkpointer.save(self._logs)
        else:
            self.checkpointer.save_latest_policy()
        if not self.schedule.is_finished():
            self.agent.warm_up()
            if self.session.plan.run.controls_one_machine:  # any other run compiles the tape's kernels as it needs them
                self.agent.setup.backend.warm_up()
        self._is_prepared = True

    def _run_ticks(self) -> None:
        tally, schedule, collector, checkpointer = self.tally, self.schedule, self._collector, self.checkpointer
        collector.actions_in_flight = None if schedule.is_finished() else checkpointer.take_actions_in_flight()
        clock = time.monotonic()
        unsaved = False
        while True:
            if self.folder.follow():
                self._stopper.reason = f"as its folder was moved to {self.folder.path}"
            else:
                unsaved = self._log_and_evaluate() or unsaved
            vote = self._stopper.vote(checkpoint_is_old=checkpointer.is_old(), tick_steps=collector.tick_steps)
            ending = schedule.is_finished() or vote.stops or collector.has_ended
            if ending:
                unsaved = self._halt() or unsaved
            is_due = schedule.checkpoint_is_due(self._saved_position, is_old=vote.checkpoint_is_old)
            has_failed = tally.failed_step > (checkpointer.saved_step or 0) and self.ranks.size == 1
            if unsaved and (ending or is_due or has_failed):
                if self.folder.follow():  # by a callback
                    ending, self._stopper.reason = True, f"as its folder was moved to {self.folder.path}"
                    self._halt()
                checkpointer.save(self._logs)
                if self._advisor:
                    self._advisor.after_a_checkpoint()
            self.console.advance(schedule.position, tally.wall_time, self._note())
            if ending:
                return
            if self.agent.needs_pretraining:
                self._pretrain()
            else:
                with self.session.entered():
                    collector.collect(schedule.next_due_step(checkpointer.saved_step or 0), vote.tick_steps)
            unsaved = True
            self._stopper.has_worked = True
            now = time.monotonic()
            tally.wall_time += now - clock
            clock = now

    def _note(self) -> str:
        if self.session.is_offline:
            return self.tally.latest_losses
        recent, scouted = self.tally.episode_return, self.tally.scouted_steps
        note = f"return {'-' if recent is None else f'{recent:.5g}'}"
        return f"{note} | {scouted:,.0f} steps scouted" if scouted else note

    def _log_and_evaluate(self) -> bool:
        """Does whichever is due. Returns whether an evaluation was made."""
        if self.schedule.log_is_due():
            self._log_metrics()
        return self.schedule.evaluation_is_due() and self._evaluate()

    def _halt(self) -> bool:
        """Returns whether steps had still been on their way to the agent."""
        step = self.tally.step
        self._collector.halt()
        if self.tally.step > step and self.schedule.log_is_due():
            self._log_metrics()
        return self.tally.step > step

    def _pretrain(self) -> None:
        tally, agent, session = self.tally, self.agent, self.session
        tally.pretraining_epochs += 1
        with session.entered():
            row = {"epoch": tally.pretraining_epochs} | mean_over_ranks(agent.pretrain(), self.ranks)
        if session.is_offline:
            row |= ({"updates": agent.updates} if agent.updates else {}) | session.held_out.losses(agent.policy)
        if self._logs:
            self._logs.add_pretraining(row)
        losses = [name for name in row if "loss" in name]
        tally.latest_losses = ", ".join(f"{name} {row[name]:.4g}" for name in losses)
        if session.is_offline:
            self._stopper.ask(self.callbacks.on_metrics, row, self._curriculum)
        else:
            message = f"Before the first step, epoch {row['epoch']}: {tally.latest_losses}".removesuffix(": ")
            self.console.now_and_then(message, force=not agent.needs_pretraining)

    def _log_metrics(self) -> None:
        row = self.tally.take_row(self.ranks) | mean_over_ranks(self.agent.take_metrics(), self.ranks)
        row |= self._collector.take_metrics()
        self.tally.scouted_steps = row.get("scouted_steps") or 0.0
        if self._logs and self._advisor:
            self._logs.add_metrics(row)
            self._advisor.after_a_row(row, is_last=self.schedule.is_finished())
            self._stopper.ask(self.callbacks.on_metrics, row, self._curriculum)
        self._changes.follow_first_rank()

    def _evaluate(self) -> bool:
        """Returns False if a signal or the time limit cut it short; it is then still due when the run resumes."""
        stopper = self._stopper

        def should_stop() -> bool:
            return bool(stopper.request.signal) or (stopper.is_out_of_time() and not self.schedule.is_finished())

        def keep_the_training() -> None:
            if self.ranks.size == 1:  # several ranks can only checkpoint together
                self.checkpointer.save(self._logs)

        if self._logs and self._evaluator:
            row = self._evaluator.evaluate(self._logs, should_stop=should_stop, on_failure=keep_the_training)
            if row:
                self.tally.evaluated_step = self.schedule.position
                stopper.ask(self.callbacks.on_evaluation, row, self._curriculum)
        self._changes.follow_first_rank()
        self.tally.follow_first_rank(self.ranks)
        return not self.schedule.evaluation_is_due()
