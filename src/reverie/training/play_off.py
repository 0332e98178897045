"""Chooses an offline run's policy by playing. A lower held-out loss may well play worse."""

import copy
from collections.abc import Callable

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.inference.evaluation import Evaluation

EPISODES_FACTOR = 5  # times `eval_episodes`
_STANDARD_ERRORS = 2


def play_off(policy: PolicyModule, earlier: PolicyModule, play: Callable[[], Evaluation]) -> tuple[bool, str]:
    """Whether the earlier policy wins, and a sentence on that. If it does, `policy` is left with its weights."""
    last, last_weights, wins = play(), copy.deepcopy(policy.state_dict()), False
    try:
        policy.load_state_dict(earlier.state_dict())
        rival = play()
        wins = is_clearly_better(rival, last)
    finally:
        if not wins:
            policy.load_state_dict(last_weights)
    scores = (
        f"On {len(last.returns)} new starts, the best policy so far has {_score(rival)}, and the last {_score(last)}"
    )
    return wins, f"{scores}. The run ends with the {'earlier one' if wins else 'last, as it is not clearly worse'}."


def _score(result: Evaluation) -> str:
    success = "" if result.success_rate is None else f" with {result.success_rate:.0%} success"
    return f"{result.mean_return:.5g}{success}"


def is_clearly_better(earlier: Evaluation, last: Evaluation) -> bool:
    """On the same starts: with clearly more success, or with no less success and a clearly higher return.

    The best of several short evaluations is partly luck, so the last policy keeps its place unless this holds.
    """
    count = len(last.returns)
    if earlier.success_rate is not None and last.success_rate is not None:
        lead = earlier.success_rate - last.success_rate
        if lead < 0:
            return False
        if _is_clear(lead, sum(rate * (1 - rate) for rate in (earlier.success_rate, last.success_rate)), count):
            return True
    gaps = np.subtract(earlier.returns, last.returns)
    return _is_clear(float(gaps.mean()), float(gaps.var(ddof=1)), count)


def _is_clear(lead: float, variance: float, count: int) -> bool:
    return bool(lead > _STANDARD_ERRORS * np.sqrt(variance / count))
