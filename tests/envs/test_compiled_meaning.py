"""Where numba alone would silently differ from Python, compiled code does what Python does."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import cli
from numba.extending import register_jitable

import reverie
from reverie.envs.calls import MethodCall
from reverie.envs.compiled import program, store
from reverie.envs.compiled.rows import TABLE
from reverie.envs.opening import open_envs
from reverie.envs.source import find_env
from reverie.envs.vector import EnvFault

ROWS = [0, 1]
FIRST = SECOND = 1.0


class Bare(reverie.CompiledEnv):
    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(20)

    def start(self, rng):
        pass

    def observe(self, out):
        pass


def rewards(env, *actions, **args):
    with open_envs(find_env(env, args), 1) as pool:
        pool.reset_lost()
        return [pool.step(np.float32([[action]])).reward[0] for action in actions]


class Writes(Bare):
    def __init__(self):
        self.six, self.two, self.flags = np.arange(6.0), np.ones(2), np.ones(2, bool)
        self.pairs = np.array([[1.0, 2.0], [5.0, 7.0]])

    def advance(self, action, rng):
        if action == 0:
            self.pairs -= self.pairs[0]
            return self.pairs[1, 0], False
        if action == 1:
            power = 2 * action
            power **= -1
            return power, False
        if action == 2:
            np.add(self.six[:4], self.six[:4], out=self.six[1:5])
            return self.six[4], False
        if action == 3:
            return self.pairs[ROWS].sum(), False
        if action == 4:
            self.six += self.two
        if action == 5:
            np.add(self.six[:], self.six[:], self.two)
        if action == 6:
            self.six[self.flags] = 0.0
        if action == 7:
            return self.six[self.flags].sum(), False
        return self.six.reshape(2, 3)[:, self.flags].sum(), False


@pytest.mark.slow
def test_writes_in_place_are_numpys():
    # 5 - 1; 2 ** -1; 3 + 3, from before the write; and both rows, which are now [0, 0] and [4, 5]
    assert rewards(Writes, 0, 1, 2, 3) == [4, 0.5, 6, 9]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "error"), [(4, "ValueError"), (5, "ValueError"), (6, "IndexError"), (7, "IndexError"), (8, "IndexError")]
)
def test_a_shape_that_does_not_fit_is_a_fault(action, error):
    with pytest.raises(EnvFault, match=rf"advance\(\) raised {error}.*test_compiled_meaning.py, line"):
        rewards(Writes, action)


class Scalars(Bare):
    def __init__(self):
        self.small, self.zeros = np.array([250, 3], np.uint8), np.zeros(2)

    def advance(self, action, rng):
        if action == 0:
            return min(1.0 / self.zeros[0], 5.0) + (self.small[0] - self.small[1]), False
        if action == 1:
            return self.small[1] - self.small[0], False
        if action == 2:
            return self.small[0] + 3 + self.small[1], False
        if action == 3:
            self.small[0] = 100 * action
        if action == 4:
            reward = 1.0
        return reward, False


@pytest.mark.slow
def test_numpys_numbers_divide_by_zero_as_in_numpy():
    assert rewards(Scalars, 0, 4) == [5 + 247, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "error"), [(1, "OverflowError"), (2, "OverflowError"), (3, "OverflowError"), (5, "UnboundLocalError")]
)
def test_an_overflow_or_a_variable_without_a_value_is_a_fault(action, error):
    with pytest.raises(EnvFault, match=rf"advance\(\) raised {error}.*test_compiled_meaning.py, line"):
        rewards(Scalars, action)


class Counts(Bare):
    def __init__(self):
        self.large = 2**62

    def advance(self, action, rng):
        large = self.large
        if action == 0:  # each only just fits
            return (large - 1 + large) % 7 + (-2 * large) % 5 + 3 ** (39 + action) % 7 + (-large >> 64 + action), False
        if action == 1:
            self.large += large
        if action == 2:
            return -3 * large, False
        if action == 3:
            return large << 1, False
        if action == 4:
            return 3 ** (36 + action), False
        return sum([large, large]) if action == 5 else 0, False


def test_an_integer_is_pythons_or_else_a_fault():
    assert rewards(Counts, 0) == [0 + 2 + 6 - 1] == [Counts().advance(0, None)[0]]
    for action in range(1, 6):
        with pytest.raises(EnvFault, match=r"advance\(\) raised OverflowError: the result does not fit into 64 bits"):
            rewards(Counts, action)


ORIGIN = np.zeros(2)


class OfTheClass(Bare):
    place = np.zeros(2)

    def advance(self, action, rng):
        self.place += 1
        return self.place[0], False


class OfTheModule(OfTheClass):
    def __init__(self, is_copy=False):
        self.place = ORIGIN.copy() if is_copy else ORIGIN


@pytest.mark.parametrize(("env", "count"), [(OfTheClass, 1), (OfTheModule, 1), (OfTheModule, 2)])
def test_a_write_into_an_array_that_copies_share_is_refused(env, count):
    assert rewards(OfTheModule, 0, 0, is_copy=True) == [1, 2]  # whose code must not be taken for the other's
    with pytest.raises(reverie.InputError, match=r"self\.place is given such an array.*\n +self\.place \+= 1"):
        open_envs(find_env(env), count)


class Borrows(Bare):
    def __init__(self):
        self.place, self.earlier = np.ones(2), np.ones(2)

    def start(self, rng):
        self.place = ORIGIN

    def advance(self, action, rng):
        self.earlier = self.place
        self.place = self.place + 1
        return 10 * self.place[0] + self.earlier[0], False


def test_an_array_of_the_module_may_be_assigned_if_nothing_writes_into_it():
    assert rewards(Borrows, 0, 0) == [10, 21]


class Narrower(Bare):
    def __init__(self):
        self.wide, self.narrow = np.zeros(2), np.zeros(2, np.float32)

    def advance(self, action, rng):
        self.wide = self.narrow
        return 0.0, False


def test_two_attributes_of_different_dtypes_cannot_be_one_array():
    with pytest.raises(reverie.InputError, match=r"self\.wide is given state of float32, but holds float64"):
        rewards(Narrower)


class Comprehends(Bare):
    RULES = {"bonus": 10}

    def __init__(self):
        self.cells = np.array([1.0, 2.0, 3.0])

    def view(self):
        return self.cells[1:]

    def advance(self, action, rng):
        if action == 0:
            return np.array([self.cells[i] * self.RULES["bonus"] for i in range(3)]).sum(), False
        if action == 1:  # each stops before its index leaves the array
            return any(self.cells[i] > 2 for i in range(9)) + 2 * all(self.cells[i] < 2 for i in range(9)), False
        if action == 2:
            return any(all(self.cells[i] > action - 1 for i in line) for line in ((0, 1), (1, 2))), False
        if action == 3:
            return sum(cell > 1 for cell in self.cells) + 10 * max(
                a * b for a in ROWS for b in self.cells if b < 3
            ), False
        if action == 4:
            return np.array([[10 * row + column for column in range(3)] for row in range(2)])[1, 2], False
        if action == 5:
            flags = [cell > 1 for cell in self.cells]
            return any(flags) + 2 * all(flags) + np.matmul(self.cells, np.array(self.cells, dtype=float)), False

        def twice(x):
            return self.cells[1] * x

        self.view()[0] = twice(action)
        return self.cells[1], False


@pytest.mark.slow
def test_comprehensions_and_generators_are_pythons():
    plain = [Comprehends().advance(action, None)[0] for action in range(7)]
    assert rewards(Comprehends, *range(7)) == plain == [60, 1, 1, 2 + 20, 12, 1 + 14, 12]


class Tables(Bare):
    def __init__(self):
        self.grid, self.prices = np.zeros((32, 32)), np.arange(1024.0).reshape(32, 32)
        self.row, self.today = np.zeros(32), np.zeros(32)

    def start(self, rng):
        self.row = self.grid[3]

    def look(self, day):
        self.today = self.prices[day]
        return self.today[1]

    def mark(self):
        self.row[0] += 1

    def advance(self, action, rng):
        self.mark()
        return self.grid[3, 0] + self.look(action), False


@pytest.mark.slow
def test_a_view_of_a_large_array_stays_a_view_and_one_that_is_only_read_stays_shared():
    assert rewards(Tables, 0, 1, 2) == [1 + 1, 2 + 33, 3 + 65]
    with open_envs(find_env(Tables), 2) as pool:
        assert [name for name, kind in pool._copies.layout.kinds.items() if kind.form == TABLE] == ["prices"]


class Spring:
    def __init__(self, stiffness):
        self.stiffness = stiffness

    @property
    def force(self):
        return self.stiffness


@register_jitable
def jitable(x):
    return x * FIRST


def apply(function, x):
    return function(x)


class Constants(Bare):
    def __init__(self, right=None):
        self.left = Spring(1.0)
        self.right = Spring(right) if right else self.left
        self.sizes, self.options = [1.0, 2.0], {}

    def advance(self, action, rng):
        if not isinstance(self.sizes, list) or isinstance(self.sizes, (tuple, dict)):
            return -1.0, False
        if self.options or "wind" in self.options or len(self.options):
            return -2.0, False
        return jitable(100.0) + apply(lambda x: x * SECOND, 10.0) + self.left.force + self.right.force, False


@pytest.mark.slow
def test_no_edit_is_missed_however_it_is_reached(monkeypatch):
    assert rewards(Constants, 0) == [112]
    assert rewards(Constants, 0, right=5.0) == [116]
    monkeypatch.setitem(globals(), "FIRST", 2.0)
    assert rewards(Constants, 0) == [212]
    monkeypatch.setitem(globals(), "SECOND", 3.0)
    assert rewards(Constants, 0) == [232]


class Listed(Bare):
    def __init__(self, is_copy):
        self.position = np.ones(2)
        self.bodies = [self.position.copy() if is_copy else self.position]

    def advance(self, action, rng):
        self.position[0] += 1
        return self.bodies[0][0], False


def test_code_that_took_an_array_for_a_constant_is_not_used_once_that_is_state():
    assert rewards(Listed, 0, 0, is_copy=True) == [1, 1]
    with pytest.raises(reverie.InputError, match=r"'bodies' is a constant, but shares its memory with self\.position"):
        rewards(Listed, 0, is_copy=False)


DRAWS = np.random.default_rng(0)


class Drawn(Bare):
    def __init__(self, gain=1.0):
        self.mass, self.side, self.gain = DRAWS.uniform(1, 2), int(DRAWS.integers(2)), gain
        self.terrain = DRAWS.random(1024)

    def advance(self, action, rng):
        return self.gain * (self.mass + self.side + self.terrain[action]), False


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("plain_because", ["", "of a test"])
def test_a_restore_brings_back_what_the_constructor_drew_but_keeps_a_correction(count, plain_because):
    corrected = dataclasses.replace(find_env(Drawn, {"gain": 2.0}), plain_because=plain_because)
    actions = np.ones((count, 1), np.float32)
    with open_envs(find_env(Drawn), count) as saved, open_envs(corrected, count) as restored:
        saved.reset_lost()
        saved.step(actions)
        assert restored.restore(saved.get_state(), replay=True) == []
        assert restored.step(actions).reward.tolist() == (2 * saved.step(actions).reward).tolist()


class Terrain(Bare):
    def __init__(self):
        self.heights, self.x = np.ones(1024), 0.0

    def advance(self, action, rng):
        self.x = rng.random()
        return self.heights[0], False

    def harder(self):
        self.heights[0] += self.x


@pytest.mark.parametrize("count", [1, 3])
def test_a_restore_brings_back_a_large_array_that_a_curriculum_has_edited(count):
    actions = np.ones((count, 1), np.float32)
    with open_envs(find_env(Terrain), count) as saved, open_envs(find_env(Terrain), count) as restored:
        saved.reset_lost()
        saved.step(actions)
        saved.call(MethodCall.of("harder", (), {}))
        assert restored.restore(saved.get_state(), replay=True) == []
        assert restored.step(actions).reward.tolist() == saved.step(actions).reward.tolist() != [1] * count


class DrawnList(Bare):
    def __init__(self):
        self.masses = [DRAWS.random()]

    def advance(self, action, rng):
        return self.masses[0], False


@pytest.mark.slow
def test_a_draw_that_is_no_state_is_not_called_restored(capsys):
    status, output, _ = cli(capsys, "check", f"{__file__}:DrawnList", "--steps", 5)
    assert status == 0
    assert "Copies of the environment differ in DrawnList.masses" in output
    assert "will not be exact. Draw all randomness from the rng that start()" in output
    assert "np_random" not in output


def test_a_read_only_installation_keeps_its_code_in_the_users_cache(monkeypatch):
    rewards(Listed, 0, is_copy=True)  # so that the loop over rows is loaded
    Path("file").touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(store, "_BESIDE_THE_CODE", Path("file/cannot_be_made"))
    monkeypatch.setattr(store.AppDirs, "user_cache_dir", "user")
    monkeypatch.setattr(program, "_programs", {})
    rewards(Listed, 0, is_copy=True)
    program._programs.clear()
    monkeypatch.setattr(program, "Build", None)
    assert rewards(Listed, 0, is_copy=True) == [1]
    assert len(list(Path("user").rglob("*.code"))) == 1
