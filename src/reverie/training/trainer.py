"""The training loop."""

import contextlib
import time

from reverie.agents.protocol import Agent
from reverie.core.console import Console
from reverie.core.errors import RunError
from reverie.envs.vector import EnvFault, EnvHang, VectorEnv
from reverie.envs.watchdog import Stall
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.storage.plan import Plan
from reverie.storage.sources import evaluation_source
from reverie.training.advisor import Advisor
from reverie.training.building import noting_stale_traces
from reverie.training.checkpointing import Checkpointer
from reverie.training.collectors.fast import Collector
from reverie.training.collectors.hardware import HardwareCollector
from reverie.training.collectors.real_time import RealTimeCollector
from reverie.training.curriculum import Changes, Curriculum
from reverie.training.fault_budget import FaultBudget
from reverie.training.hooks import Callbacks, wandb_listener
from reverie.training.periodic_evaluation import PeriodicEvaluator
from reverie.training.schedule import Schedule
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally, info_column, mean_over_ranks


def _collector_for(run: RunConfig, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper) -> Collector:
    if not run.controls_one_machine:
        return Collector(agent, pool, tally, stopper)
    return (RealTimeCollector if run.real_time else HardwareCollector)(agent, pool, tally, stopper, run)


class Trainer:
    """Runs training in ticks: short stretches of steps, between which it logs, evaluates, checkpoints or stops.

    Every rank steps, learns and checkpoints. Only the first one logs, evaluates and writes policies.
    """

    def __init__(
        self,
        plan: Plan,
        agent: Agent,
        pool: VectorEnv,
        folder: RunFolder,
        console: Console,
        callbacks: Callbacks,
        started: float,
    ) -> None:
        self.plan = plan
        self.agent = agent
        self.pool = pool
        self.folder = folder
        self.console = console
        self.callbacks = callbacks
        self.ranks = agent.setup.ranks
        self.tally = Tally(pool.info_sums)
        self.schedule = Schedule(plan.run, self.tally, agent)
        self._stopper = Stopper(self.ranks, started, plan.run.time_limit)
        self._collector = _collector_for(plan.run, agent, pool, self.tally, self._stopper)
        self._faults = FaultBudget(plan.run.max_faults, pool, self.tally, self._stopper, folder, console)
        self._changes = Changes(agent, self._collector.call, self.tally)
        self._curriculum = Curriculum(self._changes)
        self._advisor = Advisor(plan, agent, pool, console)
        self.checkpointer = Checkpointer(plan, self._collector, self._changes, folder, console)
        evaluated = evaluation_source(pool.source, plan.run) if plan.run.eval_every else pool.source
        self._evaluator = PeriodicEvaluator(plan, agent, evaluated, self.tally, folder, console)
        self._logs: Logs | None = None  # only the first rank has them
        self._is_prepared = False

    def run(self) -> None:
        """Trains until the run finishes or is stopped. Either way it ends with a checkpoint."""
        stopper = self._stopper
        self.pool.watchdog.before_exit = self._save_before_exit
        self.pool.survive = self._faults.survive
        try:
            with noting_stale_traces(self.folder), contextlib.ExitStack() as stack:
                if not self.ranks.rank:
                    self._open_logs(stack)
                stack.enter_context(stopper.request.listening())
                stack.enter_context(self.console.progress(self.tally.step, self.plan.run.steps))
                try:
                    self._prepare()
                    self._collector.drive(self._run_ticks)
                except EnvFault as fault:
                    self._end_on(fault)
        except RunError as error:
            if self.checkpointer.saved_step is None or not self.folder.path.exists():
                raise
            raise RunError(f"{error}\n{self._what_is_kept()}") from error
        if stopper.request.signal or not self.schedule.is_finished():
            reason = f" {stopper.reason}" if stopper.reason else ""
            self.console.say(f"Stopped{reason}, with a checkpoint at step {self.tally.step}. {self._advice()}")
        stopper.pass_on()

    def _advice(self) -> str:
        return f"To go on: {self.folder.resume_command(self.ranks.size)}"

    def _what_is_kept(self) -> str:
        return f"The checkpoint at step {self.checkpointer.saved_step} is intact. {self._advice()}"

    def _end_on(self, fault: EnvFault) -> None:
        """Raises the fault as a `RunError`, unless it is a hang that a signal ended and the run could be saved."""
        run = self.plan.run
        is_hang = isinstance(fault, EnvHang)
        # A simulator's steps are taken again, exactly, from the last checkpoint. One made in mid-step may not be exact.
        steps_cannot_recur = run.restore_env == "reset" or run.max_faults
        is_saved = (is_hang or steps_cannot_recur) and self._save_before_fault(fault.index)
        if isinstance(fault, EnvHang) and is_saved and fault.signal:
            self._stopper.request.adopt(fault.signal)
            return
        raise self._faults.report(fault) from fault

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

    def _open_logs(self, stack: contextlib.ExitStack) -> None:
        columns = [*map(info_column, self.pool.info_sums), *self.agent.metric_names]
        self._logs = Logs(self.folder, columns, self.checkpointer.log_marks)
        stack.callback(self._logs.close)
        if self.plan.run.wandb:
            self._logs.listener = stack.enter_context(wandb_listener(self.plan, self.folder, self.console.warn))

    def _prepare(self) -> None:
        if self.checkpointer.saved_step is None or not self.schedule.is_finished():
            self._collector.begin()
        if not self.schedule.is_finished():
            self._advisor.before_training()
        if self.checkpointer.saved_step is None:
            self.checkpointer.save(self._logs)
        else:
            self.checkpointer.save_latest_policy()
        if not self.schedule.is_finished():
            self.agent.warm_up()
        self._is_prepared = True

    def _run_ticks(self) -> None:
        tally = self.tally
        schedule = self.schedule
        collector = self._collector
        checkpointer = self.checkpointer
        collector.actions_in_flight = None if schedule.is_finished() else checkpointer.take_actions_in_flight()
        clock = time.monotonic()
        unsaved = False
        while True:
            self.folder.follow()
            unsaved = self._log_and_evaluate() or unsaved
            vote = self._stopper.vote(checkpoint_is_old=checkpointer.is_old(), tick_steps=collector.tick_steps)
            ending = schedule.is_finished() or vote.stops or collector.has_ended
            if ending:
                unsaved = self._halt() or unsaved
            is_due = schedule.checkpoint_is_due(checkpointer.saved_step or 0, is_old=vote.checkpoint_is_old)
            has_failed = tally.failed_step > (checkpointer.saved_step or 0) and self.ranks.size == 1
            if unsaved and (ending or is_due or has_failed):
                checkpointer.save(self._logs)
                if collector.has_pool_at_hand and not collector.has_ended:
                    self._advisor.after_a_checkpoint()
            recent = "-" if tally.episode_return is None else f"{tally.episode_return:.5g}"
            self.console.advance(tally.step, tally.wall_time, f"return {recent}")
            if ending:
                return
            with self.agent.setup.surroundings.entered():
                if self.agent.needs_pretraining:
                    self._pretrain()
                else:
                    collector.collect(schedule.next_due_step(checkpointer.saved_step or 0), vote.tick_steps)
            unsaved = True
            self._stopper.has_worked = True
            now = time.monotonic()
            tally.wall_time += now - clock
            clock = now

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
        self.tally.pretraining_epochs += 1
        row = {"epoch": self.tally.pretraining_epochs} | mean_over_ranks(self.agent.pretrain(), self.ranks)
        if self._logs:
            self._logs.add_pretraining(row)
        losses = ", ".join(f"{name} {value:.4g}" for name, value in row.items() if name.endswith("loss"))
        self.console.now_and_then(
            f"Before the first step, epoch {row['epoch']}: {losses}", force=not self.agent.needs_pretraining
        )

    def _log_metrics(self) -> None:
        row = self.tally.take_row(self.ranks) | mean_over_ranks(self.agent.take_metrics(), self.ranks)
        row |= self._collector.take_metrics()
        if self._logs:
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

        if self._logs:
            row = self._evaluator.evaluate(self._logs, should_stop=should_stop, on_failure=keep_the_training)
            if row:
                stopper.ask(self.callbacks.on_evaluation, row, self._curriculum)
        self._changes.follow_first_rank()
        self.tally.follow_first_rank(self.ranks)
        return not self.schedule.evaluation_is_due()
