"""The bookkeeping of `memory.replay`. The tests hold its reference: a memory made of Python lists.

Row `position × envs + env` belongs to one environment's ring, so a row's successor is `envs` further on.
"""

import numpy as np

from reverie.maths.jit import kernel
from reverie.memory.sum_tree import assign, find

GOES_ON, TERMINATED, TRUNCATED = range(3)
SMALLEST_PRIORITY = 1e-6


@kernel
def claim_row(tree: np.ndarray, heads: np.ndarray, env: int, rows: int, stack: int) -> None:
    """Moves an environment's head on. The oldest rows, whose stacks would need that frame, leave the tree."""
    envs = len(heads)
    heads[env] = (heads[env] + envs) % rows
    for ahead in range(stack):
        assign(tree, (heads[env] + ahead * envs) % rows, 0.0)


@kernel
def release_rows(
    tree: np.ndarray, ages: np.ndarray, last: int, envs: int, n_steps: int, ended: bool, priority: float
) -> None:
    """Enters in the tree the rows whose n-step windows the step at `last` completes."""
    for back in range(0 if ended else n_steps - 1, min(n_steps, ages[last] + 1)):
        assign(tree, (last - back * envs) % len(ages), priority)


@kernel
def add_step(
    tree: np.ndarray,
    heads: np.ndarray,
    ages: np.ndarray,
    endings: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    revisions: np.ndarray,
    page_rows: int,
    stack: int,
    n_steps: int,
    action: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    priority: float,
    first_env: int,
    skipped: np.ndarray,
) -> None:
    """From `first_env` on, completes each head row with its step, and claims a row for what the step reached."""
    envs = len(heads)
    for n in range(len(reward)):
        if skipped[n]:
            continue
        env = first_env + n
        row = heads[env]
        for column in range(actions.shape[1]):
            actions[row, column] = action[n, column]
        rewards[row] = reward[n]
        endings[row] = TERMINATED if terminated[n] else TRUNCATED if truncated[n] else GOES_ON
        claim_row(tree, heads, env, len(ages), stack)
        ages[heads[env]] = min(ages[row] + 1, n_steps + stack)
        release_rows(tree, ages, row, envs, n_steps, endings[row] != GOES_ON, priority)
        revisions[row // page_rows] += 1
        revisions[heads[env] // page_rows] += 1


@kernel
def sample(
    tree: np.ndarray,
    ages: np.ndarray,
    endings: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    envs: int,
    n_steps: int,
    gamma: float,
    drawn_rows: np.ndarray,  # [batch], out
    frame_rows: np.ndarray,  # [2, batch, stack], out: of the observations, then of those that the windows reach
    drawn_actions: np.ndarray,  # [batch, action size], out
    numbers: np.ndarray,  # [3, batch], out: returns, discounts, importance weights
    uniform: np.ndarray,
    beta: float,
) -> None:
    """Draws rows by priority, and fills in their stacks' rows, actions, n-step returns, discounts and weights."""
    size, stack, rows, first_leaf = len(uniform), frame_rows.shape[2], len(ages), len(tree) // 2
    find(tree, (np.arange(size) + uniform) / size * tree[1], drawn_rows)
    smallest = np.inf
    for n in range(size):
        start = row = drawn_rows[n]
        for column in range(actions.shape[1]):
            drawn_actions[n, column] = actions[start, column]
        total, discount = 0.0, 1.0
        for _ in range(n_steps):
            ending = endings[row]
            total += discount * rewards[row]
            discount *= 0.0 if ending == TERMINATED else gamma
            row = row + envs if row + envs < rows else row + envs - rows
            if ending != GOES_ON:
                break
        for frame in range(stack):
            for end, newest in enumerate((start, row)):
                earlier = newest - (min(stack - 1 - frame, ages[newest]) * envs if frame < stack - 1 else 0)
                frame_rows[end, n, frame] = earlier if earlier >= 0 else earlier + rows
        numbers[0, n], numbers[1, n], numbers[2, n] = total, discount, tree[first_leaf + start]
        smallest = min(smallest, numbers[2, n])
    for n in range(size):
        numbers[2, n] = 1.0 if numbers[2, n] == smallest else (smallest / numbers[2, n]) ** beta


@kernel
def reprioritise(tree: np.ndarray, rows: np.ndarray, priorities: np.ndarray, alpha: float) -> float:
    """Returns the largest priority."""
    largest = 0.0
    for n in range(len(rows)):
        priority = max(priorities[n], SMALLEST_PRIORITY)
        assign(tree, rows[n], priority**alpha)
        largest = max(largest, priority)
    return largest


@kernel
def count_steps_left(endings: np.ndarray, heads: np.ndarray, rows: np.ndarray, most: int, out: np.ndarray) -> None:
    """From each row on, the steps of its episode that are stored, its own included."""
    envs = len(heads)
    for n in range(len(rows)):
        row = rows[n]
        steps = 1
        while steps < most and endings[row] == GOES_ON and (row + envs) % len(endings) != heads[row % envs]:
            row = (row + envs) % len(endings)
            steps += 1
        out[n] = steps


@kernel
def begin_episodes(tree: np.ndarray, heads: np.ndarray, ages: np.ndarray, stack: int, starting: np.ndarray) -> None:
    """Claims a row for the first observation of each environment that is `starting`."""
    for env in range(len(heads)):
        if starting[env]:
            claim_row(tree, heads, env, len(ages), stack)
            ages[heads[env]] = 0


@kernel
def note_endings(starting: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
    """Those environments whose episodes have ended are `starting` the next."""
    for env in range(len(starting)):
        starting[env] = terminated[env] or truncated[env]


@kernel
def put_frames(frames: np.ndarray, rows: np.ndarray, given: np.ndarray, chosen: np.ndarray) -> None:
    """frames[rows[chosen]] = given[chosen], for rows of bytes."""
    for n in range(len(rows)):
        frame, source = frames[rows[n]], given[n]
        for byte in range(len(frame) if chosen[n] else 0):
            frame[byte] = source[byte]


@kernel
def take_frames(frames: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """out = frames[rows], for rows of bytes."""
    for n in range(len(rows)):
        frame, target = frames[rows[n]], out[n]
        for byte in range(len(frame)):
            target[byte] = frame[byte]


@kernel
def power(base: np.ndarray, exponent: float, out: np.ndarray) -> None:
    """Of one number."""
    out[0] = base[0] ** exponent


@kernel
def reprioritise_and_note(
    tree: np.ndarray, rows: np.ndarray, priorities: np.ndarray, alpha: float, largest: np.ndarray
) -> None:
    """`reprioritise`, from any floats. `largest` has the one number, so far."""
    largest[0] = max(largest[0], reprioritise(tree, rows, priorities.astype(np.float64), alpha))
