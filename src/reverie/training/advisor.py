"""Tells the user, once each, what a run finds out about its environments."""

import functools

from reverie.agents.protocol import Agent
from reverie.core.console import Console
from reverie.envs.snapshot import differing
from reverie.envs.vector import VectorEnv
from reverie.storage.logs import Row
from reverie.storage.plan import Plan
from reverie.training import cautions
from reverie.training.tally import info_column


class Advisor:
    """Only the first rank's speaks."""

    def __init__(self, plan: Plan, agent: Agent, pool: VectorEnv, console: Console) -> None:
        self._plan = plan
        self._agent = agent
        self._pool = pool
        self._console = console
        self._warn = functools.cache(console.warn)
        self._is_first_rank = not agent.setup.ranks.rank
        self._has_warned_of_workers = False
        self._unreported = list(pool.info_sums)

    def before_training(self) -> None:
        """Call it once the environments have been reset."""
        if not self._is_first_rank:
            return
        pool = self._pool
        warnings = []
        if not pool.source.family and (names := differing(pool.constants())):
            warnings.append(cautions.about_differences(names))
        could_mask = self._agent.takes_masks and pool.action_layout.choices and not self._plan.run.action_mask
        if could_mask and (convention := pool.mask_convention()):
            warnings.append(cautions.about_unused_mask(convention))
        if not self._agent.policy.critic_paths:
            warnings += cautions.about_privileged_keys(pool.info)
        for warning in warnings:
            self._warn(warning)
        if pool.info.missing_adapter:
            self._console.say(cautions.about_missing_adapter(pool.info.missing_adapter))
        self.after_a_checkpoint()

    def after_a_checkpoint(self) -> None:
        """Compares the workers' variables with this process's."""
        if self._is_first_rank and not self._has_warned_of_workers and (names := self._pool.cut_off()):
            self._has_warned_of_workers = True
            self._warn(cautions.about_cut_off(names))

    def after_a_row(self, row: Row, *, is_last: bool) -> None:
        """A key may be reported only at an episode's end, so it is not missed before one has ended."""
        for caution in self._pool.cautions():
            self._warn(caution)
        self._unreported = [key for key in self._unreported if row[info_column(key)] is None]
        for key in self._unreported if row["episodes"] or is_last else ():
            self._warn(f"No step's info has had a number under '{key}' yet. `reverie check` lists the keys that have.")
