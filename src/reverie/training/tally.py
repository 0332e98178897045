"""Counts a run's steps, episodes and time, and turns them into rows of metrics."""

import statistics

from reverie.core.state import State, Stateful, keys
from reverie.distributed.ranks import Ranks
from reverie.envs.episode import Episode

# Over the episodes since the last row.
SUMS = ("episodes", "return", "length", "successes", "final_successes", "unaided_successes", "corrections")


def mean_over_ranks(metrics: dict[str, float], ranks: Ranks) -> dict[str, float]:
    """Averages each metric over the ranks that report it."""
    if ranks.size == 1:
        return metrics
    parts = ranks.gather(metrics)
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: statistics.fmean(part[name] for part in parts if name in part) for name in names}


def info_column(key: str) -> str:
    """The column of a key that `log_info` names."""
    return f"info_{key}"


class Tally(Stateful):
    """A run's progress: its steps, time and episodes, and when it last logged and evaluated."""

    stored_keys = keys(
        *("step", "pretraining_epochs", "wall_time", "episodes", "logged_step", "logged_time", "evaluated_step"),
        *("best_return", "episode_return", "episode_length", "success_rate", "reports_success", "unlogged"),
        *("info_sums", "final_success_rate", "unaided_success_rate", "correction_share", "faults"),
        "best_success",
    )

    def __init__(self, info_sums: dict[str, list[float]]) -> None:
        """The environments add to `info_sums`: each logged key's total and count since the last row."""
        self.info_sums = info_sums
        self.step = 0
        self.pretraining_epochs = 0
        self.wall_time = 0.0
        self.episodes = 0
        self.logged_step = 0
        self.logged_time = 0.0
        self.evaluated_step = 0
        self.best_return: float | None = None
        self.best_success: float | None = None  # of that same evaluation
        # Means over the episodes behind the latest row that had any.
        self.episode_return: float | None = None
        self.episode_length: float | None = None
        self.success_rate: float | None = None
        self.final_success_rate: float | None = None
        self.unaided_success_rate: float | None = None  # these two, only once an operator has taken over
        self.correction_share: float | None = None
        self.reports_success = False
        self.failed_step = 0  # when an episode last failed; a checkpoint follows, so none has to hold this
        self.latest_losses = ""  # of pretraining, for the display
        self.scouted_steps = 0.0  # of the latest row, for the display
        self.faults = 0  # that this rank has survived
        self.unlogged: dict[str, float] = dict.fromkeys(SUMS, 0)

    def set_state(self, state: State) -> None:
        """An older checkpoint does not know its best evaluation's success."""
        super().set_state({"best_success": None} | state)

    def add(self, episode: Episode, *, is_aided: bool = False) -> None:
        """Counts an episode that has ended towards the next row, unless a fault cut it short or a scout played it."""
        if episode.has_failed:
            self.failed_step = self.step
        if episode.has_failed or is_aided:
            return
        self.unlogged["episodes"] += 1
        self.unlogged["return"] += float(episode.total_reward)
        self.unlogged["length"] += episode.length
        if episode.success is not None:
            self.reports_success = True
            self.unlogged["successes"] += episode.success
            self.unlogged["final_successes"] += bool(episode.final_success)
            self.unlogged["unaided_successes"] += episode.success and not episode.corrections
        self.unlogged["corrections"] += episode.corrections

    def follow_first_rank(self, ranks: Ranks) -> None:
        """Copies the results of evaluation from the first rank, which is the only one that evaluates."""
        self.evaluated_step, self.best_return = ranks.gather((self.evaluated_step, self.best_return))[0]

    def take_row(self, ranks: Ranks) -> dict[str, float | None]:
        """The run's own columns of a row of metrics, over all ranks' episodes since the last row."""
        sums, reports, faults = zip(*ranks.gather((self.unlogged, self.reports_success, self.faults)), strict=True)
        self.unlogged = {name: sum(part[name] for part in sums) for name in sums[0]}
        self.reports_success = any(reports)
        if count := self.unlogged["episodes"]:
            self.episodes += int(count)
            self.episode_return = self.unlogged["return"] / count
            self.episode_length = self.unlogged["length"] / count
            self._update_shares(count)
            self.unlogged = dict.fromkeys(self.unlogged, 0)
        speed = (self.step - self.logged_step) / max(self.wall_time - self.logged_time, 1e-9)
        self.logged_step = self.step
        self.logged_time = self.wall_time
        where_they_apply = {
            "final_success_rate": self.final_success_rate,
            "unaided_success_rate": self.unaided_success_rate,
            "correction_share": self.correction_share,
            "faults": sum(faults) or None,
        }
        return {
            "step": self.step,
            "episode_return": self.episode_return,
            "episode_length": self.episode_length,
            "episodes": self.episodes,
            "success_rate": self.success_rate,
            **{name: value for name, value in where_they_apply.items() if value is not None},
            **self._take_info(ranks),
            "wall_time": round(self.wall_time, 4),
            "steps_per_second": round(speed, 1),
        }

    def _update_shares(self, episodes: float) -> None:
        sums = self.unlogged
        has_operator = bool(sums["corrections"]) or self.correction_share is not None
        if has_operator:
            self.correction_share = sums["corrections"] / sums["length"]
        if self.reports_success:
            self.success_rate = sums["successes"] / episodes
            self.final_success_rate = sums["final_successes"] / episodes
            self.unaided_success_rate = sums["unaided_successes"] / episodes if has_operator else None

    def _take_info(self, ranks: Ranks) -> dict[str, float | None]:
        means = {}
        parts = ranks.gather(self.info_sums) if self.info_sums else []
        for key, own in self.info_sums.items():
            total, count = (sum(part[key][place] for part in parts) for place in (0, 1))
            means[info_column(key)] = total / count if count else None
            own[:] = 0.0, 0
        return means
