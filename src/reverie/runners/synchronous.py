"""The one training loop."""

import contextlib
import math
import time
from typing import NamedTuple

import numpy as np

from reverie.agents.protocol import Agent
from reverie.core.console import Console
from reverie.core.errors import InputError, RunError, diverged
from reverie.core.state import State, StateMismatch
from reverie.envs.pool import EnvFault, EnvPool
from reverie.runners.evaluation import Evaluation, EvaluationStopped, play_episodes
from reverie.runners.hooks import Callback, Callbacks, asks_to_stop, wandb_listener
from reverie.runners.process import StopRequest
from reverie.runners.tally import Tally, mean_over_ranks
from reverie.runs.checkpoints import CheckpointStore
from reverie.runs.config import CHECKPOINT_SECONDS
from reverie.runs.faults import report_fault
from reverie.runs.folder import RunFolder
from reverie.runs.logs import Logs, Row
from reverie.runs.plan import Plan
from reverie.runs.policy_file import save_policy

_TICK_SECONDS = 0.25


class _Vote(NamedTuple):
    """What depends on a clock, a signal or the first rank alone, and so must be agreed between ticks."""

    signal: int
    reason: str  # to stop early without a signal
    checkpoint_is_old: bool
    tick_steps: int


class Trainer:
    """Each duty falls due by the step count alone, so a resumed run does each at the same step.

    Every rank steps, learns and checkpoints. Only the first one logs, evaluates and writes policies.
    """

    def __init__(
        self,
        plan: Plan,
        agent: Agent,
        pool: EnvPool,
        folder: RunFolder,
        console: Console,
        callbacks: Callbacks,
        started: float,
    ) -> None:
        self.plan, self.agent, self.pool, self.folder, self.console = plan, agent, pool, folder, console
        self.callbacks, self.ranks = callbacks, agent.setup.ranks
        self.tally = Tally()
        self.store = CheckpointStore(folder.checkpoints_of(self.ranks.rank))
        self.stop = StopRequest()
        self.logs: Logs | None = None
        self.saved_step: int | None = None
        self.stop_reason = ""
        self._deadline = started + (plan.run.time_limit or math.inf)
        self._log_marks: dict[str, int] = {}
        self._needs_reset = list(range(pool.count))
        self._finished_envs: State | None = None
        self._callback_error: Exception | None = None
        self._saved_at = self._clock = time.monotonic()
        self._tick_steps, self._has_stepped = 1, False

    def restore(self, state: State) -> None:
        run = self.plan.run
        try:
            self.tally.set_state(state["tally"])
            self.tally.follow_first_rank(self.ranks)
            self.agent.set_state(state["agent"])
            lost = self.pool.restore(state["envs"], replay=run.restore_env == "replay" and not self.is_finished())
        except StateMismatch as error:
            raise InputError(
                f"The checkpoint does not fit {self.folder.config} and its environment: {error}. "
                "Undo the change to either, or train a new run."
            ) from error
        self.saved_step, self._log_marks = self.tally.step, state["logs"]
        # A finished run leaves its environments alone, and its checkpoint with them.
        self._needs_reset = [] if self.is_finished() else lost
        self._finished_envs = state["envs"] if self.is_finished() else None
        for index in self._needs_reset:
            self.agent.abandon(index, self.pool.observations)
        if self._needs_reset and run.restore_env == "replay":
            self.console.warn(
                f"Environments {[self.pool.first + index for index in lost]} could not be restored: their seed and "
                "actions do not determine the episode, or it outgrew the action log. They start new episodes, so "
                "this resume is not exact."
            )

    def has_reached_its_return(self) -> bool:
        run = self.plan.run
        judged = self.tally.best_return if run.eval_every else self.tally.episode_return
        return run.stop_at_return is not None and judged is not None and judged >= run.stop_at_return

    def is_finished(self) -> bool:
        return (
            self.tally.step >= self.plan.run.steps and not self.agent.needs_pretraining
        ) or self.has_reached_its_return()

    def run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                if not self.ranks.rank:
                    self.logs = stack.enter_context(
                        contextlib.closing(Logs(self.folder, self.agent.metric_names, self._log_marks))
                    )
                    if self.plan.run.wandb:
                        self.logs.listener = stack.enter_context(
                            wandb_listener(self.plan, self.folder, self.console.warn)
                        )
                stack.enter_context(self.stop.listening())
                stack.enter_context(self.console.progress(self.tally.step, self.plan.run.steps))
                try:
                    self._run_to_end()
                except EnvFault as fault:
                    fault.index += self.pool.first
                    step = self.tally.step + (fault.index + 1 if fault.episode.length else 0)
                    raise report_fault(fault, self.pool.source, self.folder.faults, step, "environment") from fault
        except RunError as error:
            if self.saved_step is None:
                raise
            raise RunError(f"{error}\nThe checkpoint at step {self.saved_step} is intact. {self._advice()}") from error
        if self.stop.signal or not self.is_finished():
            reason = f" {self.stop_reason}" if self.stop_reason else ""
            self.console.say(f"Stopped{reason}, with a checkpoint at step {self.tally.step}. {self._advice()}")
        if self._callback_error:
            raise self._callback_error
        self.stop.pass_on()

    def _advice(self) -> str:
        return f"To go on: {self.folder.resume_command(self.ranks.size)}"

    def _run_to_end(self) -> None:
        run, tally = self.plan.run, self.tally
        for index in self._needs_reset:
            self.pool.reset(index)
        if self.saved_step is None:
            self._checkpoint()
        else:
            self._save_latest_policy()
        if not self.is_finished():
            self.agent.warm_up()
        self._clock, unsaved = time.monotonic(), False
        while True:
            if tally.step >= self._due(tally.logged_step, run.log_every):
                self._log_metrics()
            if self._evaluation_is_due():
                unsaved = self._evaluate() or unsaved
            vote = self._agree()
            ending = self.is_finished() or bool(vote.signal or vote.reason)
            due = self._due(self.saved_step or 0, run.checkpoint_every)
            if unsaved and (ending or (vote.checkpoint_is_old if run.checkpoint_every is None else tally.step >= due)):
                self._checkpoint()
                unsaved, due = False, self._due(tally.step, run.checkpoint_every)
            recent = "-" if tally.episode_return is None else f"{tally.episode_return:.5g}"
            self.console.advance(tally.step, tally.wall_time, f"return {recent}")
            if ending:
                return
            if self.agent.needs_pretraining:
                self._pretrain()
            else:
                duties = (self._due(tally.logged_step, run.log_every), self._due(tally.evaluated_step, run.eval_every))
                self._collect(min(*duties, due, run.steps), vote.tick_steps)
            unsaved = self._has_stepped = True
            before, self._clock = self._clock, time.monotonic()
            tally.wall_time += self._clock - before

    def _agree(self) -> _Vote:
        now = time.monotonic()
        reason = self.stop_reason or ("by the time limit" if self._is_out_of_time() else "")
        votes = self.ranks.gather(
            _Vote(self.stop.signal, reason, now - self._saved_at >= CHECKPOINT_SECONDS, self._tick_steps)
        )
        self.stop_reason = max(vote.reason for vote in votes)
        return votes[0]._replace(signal=self.stop.adopt(max(vote.signal for vote in votes)), reason=self.stop_reason)

    def _is_out_of_time(self) -> bool:
        """Never before the first tick, so that any limit lets a run that is resumed again and again finish."""
        return self._has_stepped and time.monotonic() >= self._deadline

    def _due(self, last: int, every: int | None) -> float:
        """The step at which a duty that was last done at `last` is next due: its period, or the end."""
        total = self.plan.run.steps
        return min((last // every + 1) * every, total) if every and last < total else math.inf

    def _evaluation_is_due(self) -> bool:
        run, tally = self.plan.run, self.tally
        if tally.pretraining_epochs and not (tally.step or self.agent.needs_pretraining):
            return bool(run.eval_every) and tally.best_return is None
        return tally.step >= self._due(tally.evaluated_step, run.eval_every)

    def _collect(self, until: float, tick_steps: int) -> None:
        """Steps until a duty is due or the display should refresh. This is the hot loop."""
        agent, pool, tally, stop, now = self.agent, self.pool, self.tally, self.stop, time.monotonic
        stride, is_alone, started = pool.count * self.ranks.size, self.ranks.size == 1, now()
        deadline = started + _TICK_SECONDS
        if not is_alone:  # ranks must leave at the same step, which no clock could promise
            until = min(until, tally.step + tick_steps * stride)
        while tally.step < until:
            agent.observe(pool.step(agent.act(pool.observations)))
            tally.step += stride
            if pool.finished:
                for index in pool.finished:
                    tally.add(pool.episodes[index])
                pool.reset_finished()
            agent.update()
            if is_alone and (stop.signal or now() >= deadline):
                break
        self._tick_steps = min(2 * tick_steps, 1024) if now() < deadline + _TICK_SECONDS else max(tick_steps // 2, 1)

    def _pretrain(self) -> None:
        self.tally.pretraining_epochs += 1
        row = {"epoch": self.tally.pretraining_epochs} | mean_over_ranks(self.agent.pretrain(), self.ranks)
        if self.logs:
            self.logs.add_pretraining(row)
        losses = ", ".join(f"{name} {value:.4g}" for name, value in row.items() if name.endswith("loss"))
        self.console.now_and_then(f"Cloning, epoch {row['epoch']}: {losses}", force=not self.agent.needs_pretraining)

    def _log_metrics(self) -> None:
        row = self.tally.take_row(self.ranks) | mean_over_ranks(self.agent.take_metrics(), self.ranks)
        if self.logs:
            self.logs.add_metrics(row)
            self._call(self.callbacks.on_metrics, row)

    def _call(self, callback: Callback | None, row: Row) -> None:
        try:
            if asks_to_stop(callback, row):
                self.stop_reason = "by a callback"
        except Exception as error:  # raised again once there is a checkpoint
            self.stop_reason, self._callback_error = "by an error in a callback", error

    def _evaluate(self) -> bool:
        """Returns False if a signal or the time limit cut it short; it is then still due when the run resumes."""
        tally, result = self.tally, self._play() if self.logs else None
        if self.logs and result:
            if is_best := tally.best_return is None or result.mean_return >= tally.best_return:
                tally.best_return = result.mean_return
                save_policy(self.folder.best_policy, self.plan.kind.name, self.agent.policy, tally.step)
            tally.evaluated_step = tally.step
            row = {
                "step": tally.step,
                "mean_return": result.mean_return,
                "std_return": float(np.std(result.returns)),
                "mean_length": float(np.mean(result.lengths)),
                "success_rate": result.success_rate,
            }
            self.logs.add_evaluation(row)
            self.console.say(f"Evaluation at step {tally.step:,}: {result.mean_return:.5g}{' (best)' * is_best}")
            self._call(self.callbacks.on_evaluation, row)
        tally.follow_first_rank(self.ranks)
        return not self._evaluation_is_due()

    def _play(self) -> Evaluation | None:
        run, source = self.plan.run, self.pool.source
        try:
            # Made afresh, so that no evaluation depends on the ones before it.
            with EnvPool(source, min(run.eval_episodes, run.num_envs), workers=run.workers) as pool:
                return play_episodes(
                    self.agent.policy,
                    pool,
                    episodes=run.eval_episodes,
                    seed=run.seed,
                    max_steps=run.eval_max_steps,
                    should_stop=lambda: bool(self.stop.signal) or (self._is_out_of_time() and not self.is_finished()),
                )
        except EvaluationStopped:
            return None
        except (EnvFault, InputError) as error:
            if self.ranks.size == 1:
                self._checkpoint()  # training itself is sound up to here
            if isinstance(error, EnvFault):
                raise report_fault(
                    error, source, self.folder.faults, self.tally.step, "evaluation environment"
                ) from error
            raise RunError(f"Cannot evaluate, which --eval-every 0 turns off: {error}") from error

    def _checkpoint(self) -> None:
        if not all(weight.isfinite().all() for weight in self.agent.policy.parameters()):
            raise diverged("a weight")
        state = {
            "tally": self.tally.get_state(),
            "agent": self.agent.get_state(),
            "envs": self._finished_envs or self.pool.get_state(),
            "logs": self.logs.sync() if self.logs else {},
        }
        self.store.save(self.tally.step, state, number=self.tally.step + self.tally.pretraining_epochs)
        self.ranks.gather(None)  # it is whole only once every rank has written its part
        self.saved_step = self.tally.step
        self._save_latest_policy()
        self._saved_at = time.monotonic()

    def _save_latest_policy(self) -> None:
        if not self.ranks.rank:
            save_policy(self.folder.policy, self.plan.kind.name, self.agent.policy, self.tally.step)
