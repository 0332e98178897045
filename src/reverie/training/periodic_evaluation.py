"""The evaluations that a run makes while it trains."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reverie.core.errors import InputError, RunError
from reverie.core.seeds import derive_seed
from reverie.envs.opening import open_envs
from reverie.envs.source import EnvSource
from reverie.envs.vector import EnvFault, EnvHang
from reverie.inference.episodes import PlayingStopped
from reverie.inference.evaluation import Evaluation, can_sample, play_episodes
from reverie.inference.greedy import GreedyTape
from reverie.storage.faults import report_fault
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs, Row
from reverie.storage.policy_file import load_policy
from reverie.training.cautions import about_greedy_returns
from reverie.training.play_off import EPISODES_FACTOR, play_off
from reverie.training.session import Session
from reverie.training.tally import Tally

_OFFLINE_ENVS = 16


@dataclass
class PeriodicEvaluator:
    """Evaluates the agent's current policy, logs the result, and keeps the best policy. Only the first rank does."""

    session: Session
    source: EnvSource
    tally: Tally
    folder: RunFolder
    has_hinted: bool = False

    @functools.cached_property
    def _tape(self) -> GreedyTape:
        return GreedyTape(self.session.agent.policy)

    def evaluate(self, logs: Logs, *, should_stop: Callable[[], bool], on_failure: Callable[[], None]) -> Row | None:
        """Returns the logged row, or None if `should_stop` cut the evaluation short.

        If an evaluation environment fails, `on_failure` is called before the error is raised.
        """
        tally = self.tally
        try:
            result = self._play(should_stop, on_failure)
            is_best = self._is_best(result)
            if self.session.is_offline and not (is_best or self.session.agent.needs_pretraining):
                is_best = not self._takes_the_earlier_best(should_stop, on_failure)
        except PlayingStopped:
            return None
        except EnvFault as fault:
            if isinstance(fault, EnvHang) and fault.signal:
                return None
            on_failure()
            raise report_fault(fault, self.source, self.folder.faults, tally.step, "evaluation environment") from fault
        except InputError as error:
            on_failure()
            raise RunError(f"Cannot evaluate, which --eval-every 0 turns off: {error}") from error
        if is_best:
            self.session.require_sound()
            tally.best_return, tally.best_success = result.mean_return, result.success_rate
            self.session.save_policy(self.folder, tally.step, as_best=True)
        row = {
            "step": tally.step,
            "mean_return": result.mean_return,
            "std_return": float(np.std(result.returns)),
            "mean_length": float(np.mean(result.lengths)),
            "success_rate": result.success_rate,
        }
        for name in ("final_success_rate", "unaided_success_rate"):
            if (share := getattr(result, name)) is not None:
                row[name] = share
        if self.session.is_offline:
            row["epoch"] = tally.pretraining_epochs
        logs.add_evaluation(row)
        when = f"epoch {tally.pretraining_epochs:,}" if self.session.is_offline else f"step {tally.step:,}"
        self.session.console.say(f"Evaluation at {when}: {result.mean_return:.5g}{' (best)' if is_best else ''}")
        hint = about_greedy_returns(result.mean_return, tally.episode_return)
        run = self.session.plan.run
        if (
            hint
            and not (self.has_hinted or run.sample or run.evaluates_elsewhere)
            and can_sample(self.session.agent.policy)
        ):
            self.has_hinted = True
            self.session.console.say(hint)
        return row

    def _is_best(self, result: Evaluation) -> bool:
        """An offline run has not learned from this environment's reward, so success comes first there."""
        tally, success = self.tally, result.success_rate
        if self.session.is_offline and success is not None and tally.best_success not in (None, success):
            return success > (tally.best_success or 0)
        return tally.best_return is None or result.mean_return >= tally.best_return

    def _takes_the_earlier_best(self, should_stop: Callable[[], bool], on_failure: Callable[[], None]) -> bool:
        """The best policy so far and the last one play on new starts. The winner's weights stay in the agent."""
        session = self.session
        try:
            earlier = load_policy(self.folder.best_policy, session.plan.kind.name)
        except InputError as error:
            session.console.warn(f"The last policy is kept, as the best one so far cannot be read: {error}")
            return False
        episodes, seed = (
            session.plan.run.eval_episodes * EPISODES_FACTOR,
            derive_seed(session.plan.run.seed, "play-off"),
        )
        wins, verdict = play_off(
            session.agent.policy, earlier, lambda: self._play(should_stop, on_failure, episodes, seed)
        )
        session.console.say(verdict)
        return wins

    def _play(
        self,
        should_stop: Callable[[], bool],
        on_failure: Callable[[], None],
        episodes: int | None = None,
        seed: int | None = None,
    ) -> Evaluation:
        run = self.session.plan.run
        episodes = episodes or run.eval_episodes
        # Made afresh, so that no evaluation depends on the ones before it.
        with open_envs(
            self.source,
            min(episodes, _OFFLINE_ENVS if self.session.is_offline else run.num_envs),
            workers=run.workers,
            seed=derive_seed(run.seed, "evaluation"),
            step_timeout=run.step_timeout,
            role="Evaluation environment",
            before_exit=lambda _: on_failure(),
        ) as pool:
            return play_episodes(
                self.session.agent.policy,
                pool,
                episodes=episodes,
                seed=run.seed if seed is None else seed,
                max_steps=run.eval_max_steps,
                sample=run.sample,
                should_stop=should_stop,
                tape=self._tape,
            )
