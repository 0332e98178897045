"""How steady a control loop is, and how much is learned beside it."""

import collections
import statistics

from reverie.agents.protocol import Agent

SLACK = 0.1  # of the period; a longer one is an overrun
LEAST_SLACK_SECONDS = 0.002
_REMEMBERED_PERIODS = 200
_FEWEST_PERIODS = 10
_ALARMING_SECONDS = 0.1  # beyond two periods, one overrun is enough for a warning
_ALARMING_OVERRUNS = 3  # among those that are remembered


class PeriodLog:
    """Turns the times between commands into columns of the log, and warns of overruns."""

    def __init__(self, period: float | None, agent: Agent, *, is_real_time: bool) -> None:
        """Without a `period`, overruns are measured against the median of the latest ones."""
        self._period = period
        self._agent = agent
        self._is_real_time = is_real_time
        self._recent: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_PERIODS)
        self._were_late: collections.deque[bool] = collections.deque(maxlen=_REMEMBERED_PERIODS)
        self._delays: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_PERIODS)
        self._has_warned = False
        self._unlogged: list[float] = []
        self._overruns = 0
        self._steps = 0
        self._logged_updates: int | None = None  # unknown until any pretraining or restoring is over

    def add(self, period: float | None, delay: float | None = None) -> None:
        """Takes in one step. An episode's first has no period. `delay` is the age of the observation at its command."""
        if self._logged_updates is None:
            self._logged_updates = self._agent.updates
        self._steps += 1
        if period is None:
            return
        if delay is not None:
            self._delays.append(delay)
            if len(self._delays) == 1 or self._steps % _FEWEST_PERIODS == 0:
                self._agent.policy.describe_machine(observation_delay=round(statistics.median(self._delays), 4))
        self._unlogged.append(period)
        self._recent.append(period)
        if self._period is None and len(self._recent) < _FEWEST_PERIODS:
            return
        usual = self._period or statistics.median(self._recent)
        is_late = period > usual + max(SLACK * usual, LEAST_SLACK_SECONDS)
        self._overruns += is_late
        self._were_late.append(is_late)
        is_alarming = period > 2 * usual + _ALARMING_SECONDS or sum(self._were_late) >= _ALARMING_OVERRUNS
        if is_late and is_alarming and not self._has_warned:
            self._has_warned = True
            self._warn(usual)

    def _warn(self, usual: float) -> None:
        fix = "Free a core, or use a smaller network." if self._is_real_time else "--real-time learns beside the loop."
        self._agent.setup.warn(
            f"The control loop overruns: its period of {1000 * usual:.0f} ms has stretched to "
            f"{1000 * max(self._recent):.0f} ms. {fix} The log's overruns column counts them."
        )

    def take(self) -> dict[str, float]:
        """The columns for the steps since the last call. Periods are in seconds."""
        if not self._steps:
            return {}
        updates = self._agent.updates - (self._logged_updates or 0)
        row = {"overruns": self._overruns, "updates_per_step": updates / self._steps}
        if self._unlogged:
            row = {"period_mean": statistics.fmean(self._unlogged), "period_max": max(self._unlogged)} | row
        if self._delays:
            row["observation_delay"] = statistics.median(self._delays)
        self._unlogged = []
        self._overruns = 0
        self._steps = 0
        self._logged_updates = self._agent.updates
        return row
