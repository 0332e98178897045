"""Tells the user, once each, what a run finds out about its environments. What rests on a guess is for `check`."""

import functools

from reverie.envs.vector import VectorEnv
from reverie.storage.logs import Row
from reverie.training import cautions
from reverie.training.session import Session
from reverie.training.tally import info_column


class Advisor:
    """Only the first rank has one."""

    def __init__(self, session: Session, pool: VectorEnv) -> None:
        self._session = session
        self._pool = pool
        self._warn = functools.cache(session.console.warn)
        self._unreported = list(pool.info_sums)

    def before_training(self) -> None:
        """Call it once the environments have been reset."""
        pool, session = self._pool, self._session
        could_mask = session.agent.takes_masks and pool.action_layout.choices and not session.plan.run.action_mask
        if could_mask and (convention := pool.mask_convention()):
            self._warn(cautions.about_unused_mask(convention))
        for warning in () if session.agent.policy.critic_paths else cautions.about_privileged_keys(pool.info):
            self._warn(warning)
        if pool.info.missing_adapter:
            session.console.say(cautions.about_missing_adapter(pool.info.missing_adapter))

    def after_a_checkpoint(self) -> None:
        """Compares the workers' variables with this process's, which a callback may have changed."""
        if not self._session.plan.run.controls_one_machine and (names := self._pool.diverged_variables()):
            self._warn(cautions.about_diverged_workers(names))

    def after_a_row(self, row: Row, *, is_last: bool) -> None:
        """A key may be reported only at an episode's end, so it is not missed before one has ended."""
        for caution in self._pool.cautions():
            self._warn(caution)
        self._pool.before_callback()  # the row goes to on_metrics next
        self._unreported = [key for key in self._unreported if row[info_column(key)] is None]
        for key in self._unreported if row["episodes"] or is_last else ():
            self._warn(f"No step's info has had a number under '{key}' yet. `reverie check` lists the keys that have.")
