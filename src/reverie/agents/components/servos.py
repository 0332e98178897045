"""Finds the numbers of an observation that move as a servo does: by a share of the way to an earlier command."""

from collections.abc import Sequence

import numpy as np

_LONGEST_DEAD_TIME = 6  # in steps
_FEWEST_STEPS = 20
_MOST_STEPS = 20_000
_SHARES = (0.02, 1.5)  # of its error, that a servo closes in a step
_LEAST_EXPLAINED = 0.7  # of the variance of its moves
_GAIN_SLACK = 0.2
_LARGEST_OFFSET = 2  # in standard deviations of the commands


def find_servos(targets: Sequence[np.ndarray], seen: Sequence[np.ndarray]) -> np.ndarray:
    """[actions, candidates]: which follows which. Each episode has one more row in `seen` than in `targets`."""
    commands = np.concatenate(targets)
    now, after = (np.concatenate([rows[span] for rows in seen]) for span in (slice(-1), slice(1, None)))
    age = np.concatenate([np.arange(len(rows)) for rows in targets])
    found = np.zeros((commands.shape[1], now.shape[1]), bool)
    is_echo = found.copy()
    for dead_time in range(_LONGEST_DEAD_TIME + 1):
        steps = np.flatnonzero(age >= dead_time)
        steps = steps[:: len(steps) // _MOST_STEPS + 1]
        if len(steps) >= _FEWEST_STEPS:
            arrays = (commands[steps - dead_time], now[steps], after[steps] - now[steps])
            follows, repeats = _fit(*(array.astype(np.float64) for array in arrays))
            found |= follows
            is_echo |= repeats
    return found & ~is_echo


def _fit(commands: np.ndarray, places: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits move = push × command - pull × place + constant. Returns which are servos, and which only repeat it.

    A servo's push and pull are equal. A place that sums its commands up has no pull, and a goal has no push.
    """
    command, place, move = (array - array.mean(0) for array in (commands, places, moves))
    command_size, place_size = np.square(command).sum(0)[:, None], np.square(place).sum(0)
    shared, by_command, by_place = command.T @ place, command.T @ move, (place * move).sum(0)
    determinant = command_size * place_size - shared**2
    with np.errstate(all="ignore"):  # what never changes gives NaN, which passes no test
        push = (place_size * by_command - shared * by_place) / determinant
        pull = (shared * by_command - command_size * by_place) / determinant
        explained = (push * by_command - pull * by_place) / np.square(move).sum(0)
        offset = commands.mean(0)[:, None] - places.mean(0) - moves.mean(0) / push
        follows = (push > _SHARES[0]) & (push < _SHARES[1]) & (np.abs(pull - push) < _GAIN_SLACK * push)
        follows &= (explained > _LEAST_EXPLAINED) & (np.abs(offset) < _LARGEST_OFFSET * commands.std(0)[:, None])
        return follows, (np.abs(push - 1) < 1e-3) & (explained > 0.9999)
