"""An Optuna search. Trials are asked for in fixed rounds, so a second sweep repeats the first one's choices."""

import json
from collections.abc import Callable
from typing import Any

from reverie.config.fields import Field, Rule, coerce, parse_count
from reverie.core.errors import InputError, import_extra
from reverie.storage.config_file import with_plain_keys
from reverie.tools.sweeps.file import Sweep

Settings = dict[str, Any]


class Search:
    """A sweep file's [search] table, checked and ready to run."""

    def __init__(self, sweep: Sweep) -> None:
        self.optuna = import_extra("optuna", "search", "A [search] table")
        self.study: Any = None  # once it has run
        self.space = dict(sweep.search)
        try:
            self._fields = sweep.fields()
            self.trials, self.round_size, self.seed = (
                coerce(Field(name, int, default, Rule("", low=low)), self.space.pop(name, default))
                for name, default, low in (("trials", 20, 1), ("parallel", 4, 1), ("search_seed", 0, 0))
            )
            self.distributions = {name: self._distribution(name, given) for name, given in self.space.items()}
        except InputError as error:
            raise InputError(f"[search] in {sweep.name}: {error}") from None
        if not self.space:
            raise InputError(f"[search] in {sweep.name} names no setting. Add one, as in gamma = [0.9, 0.99].")
        sweep.require_at_most(self.trials)
        # Every choice, and both ends of every range.
        extremes = {
            name: given if isinstance(given, list) else [self.distributions[name].low, self.distributions[name].high]
            for name, given in self.space.items()
        }
        for index in range(max(map(len, extremes.values()))):
            sweep.plans("[search]", {name: values[index % len(values)] for name, values in extremes.items()})
        sweep.require_all_used()

    def _distribution(self, name: str, given: Any) -> Any:
        kinds = self.optuna.distributions
        if isinstance(given, list) and given:
            return kinds.CategoricalDistribution(_choices(given))
        try:
            given = {"log": False} | with_plain_keys(given)
            low = given.pop("low")
            high = given.pop("high")
            log = given.pop("log")
            if not given and isinstance(log, bool):
                if _is_count(self._fields.get(name), low, high):
                    return kinds.IntDistribution(parse_count(name, low), parse_count(name, high), log)
                return kinds.FloatDistribution(float(low), float(high), log)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise InputError(
            f"{name} must be a list of choices, or a range such as {{ low = 1e-4, high = 1e-2, log = true }}."
        )

    def run(
        self, score: Callable[[dict[str, Settings]], dict[str, float | None]]
    ) -> tuple[str, Settings, float] | None:
        """Runs the trials, and returns the best one's name, settings and score, or None if all failed.

        `score` is given one round's settings by trial name, and returns each trial's score.
        """
        optuna = self.optuna
        before = self.optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        results = []
        try:
            sampler = optuna.samplers.TPESampler(seed=self.seed % 2**32, constant_liar=True)
            self.study = study = optuna.create_study(direction="maximize", sampler=sampler)
            for first in range(0, self.trials, self.round_size):
                trials = {
                    f"trial-{n}": study.ask(self.distributions)
                    for n in range(first, min(first + self.round_size, self.trials))
                }
                chosen = {
                    name: {key: self._value(key, value) for key, value in trial.params.items()}
                    for name, trial in trials.items()
                }
                for name, value in score(chosen).items():
                    trials[name].set_user_attr("name", name)  # its runs' folders start with it
                    study.tell(trials[name], value, optuna.trial.TrialState.FAIL if value is None else None)
                    results += [] if value is None else [(name, chosen[name], value)]
        finally:
            optuna.logging.set_verbosity(before)
        return max(results, key=lambda result: result[2], default=None)

    def _value(self, name: str, drawn: Any) -> Any:
        if isinstance(self.space[name], list):
            return self.space[name][_choices(self.space[name]).index(drawn)]
        return float(f"{drawn:.4g}") if isinstance(drawn, float) else drawn


def _choices(given: list[Any]) -> list[Any]:
    """Optuna takes only plain values, so a list or a table goes by its text."""
    return [each if isinstance(each, int | float | str | None) else json.dumps(each, default=str) for each in given]


def _is_count(field: Field | None, low: Any, high: Any) -> bool:
    if field:
        return field.kind is int or field.is_list
    return isinstance(low, int) and isinstance(high, int)
