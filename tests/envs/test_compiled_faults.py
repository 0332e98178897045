"""A compiled environment fails as clearly as a plain one."""

import dataclasses
import os
import signal
from pathlib import Path

import compiled_envs
import numpy as np
import pytest
from compiled_envs import Breaks
from helpers import assert_same_run, cli, table, train

import reverie
from reverie.envs import watchdog
from reverie.envs.opening import open_envs
from reverie.envs.source import find_env
from reverie.envs.vector import EnvFault, EnvHang
from reverie.storage.checkpoints import CheckpointStore

FILE = compiled_envs.__file__
ACTIONS = np.ones((3, 1), np.float32)


def line_of(text):
    return next(number for number, line in enumerate(Path(FILE).read_text().splitlines(), 1) if text in line)


def breaking(how, after=5, **options):
    pool = open_envs(
        dataclasses.replace(find_env(Breaks, {"how": how, "after": after}), action_mask=True), 3, **options
    )
    pool.reset_lost()
    return pool


def step(pool, is_native):
    if not is_native:
        pool.step(ACTIONS)
        return pool.reset_finished()
    pool.native.actions[...] = ACTIONS
    with pool.running_natively():
        status = pool.native.call(pool.native.context)
    return pool.after_native(status)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(
    ("how", "cause", "code"),
    [
        (2, "advance() raised IndexError: index 5 is out of bounds", "self.cells[self.age] ="),
        (3, "advance() raised IndexError: index -5 is out of bounds", "-self.age])]"),
        (4, "advance() raised Halt: too hot: 5.0", "too hot"),
        (5, "advance() raised AssertionError: never", '"never"'),
        (6, "advance() raised ValueError: self.cells must keep its shape, (3,)", "np.zeros(self.age)"),
        (7, "advance() raised ValueError: math domain error", "sqrt(-self.age)"),
        (9, "advance() raised ZeroDivisionError", "1 / (self.age"),
        (10, "after advance(), the reward is NaN", ""),
        (11, "after observe(), observation contains infinity", ""),
        (12, "observe() raised IndexError: index 2 is out of bounds", "is_due(12)"),
        (13, "after action_masks(), the action mask allows nothing", ""),
    ],
)
def test_a_fault_names_its_method_and_line_and_leaves_the_last_whole_step(how, cause, code, is_native):
    with breaking(how) as pool:
        for _ in range(4):
            step(pool, is_native)
        before = pool.get_state()
        with pytest.raises(EnvFault) as caught:
            step(pool, is_native)
        fault = caught.value
        assert fault.cause.startswith(cause)
        assert not code or fault.cause.endswith(f"{FILE}, line {line_of(code)}")
        assert (fault.index, fault.episode.length, fault.is_halt) == (0, 5, how == 4)
        assert (fault.episode.seed, fault.actions.tolist()) == (pool.episode(0).seed, [[1]] * 5)
        np.testing.assert_equal(pool.state_before_hang(0), before | {"is_in_mid_step": True})


@pytest.mark.parametrize("is_native", [False, True])
def test_a_fault_in_start_has_the_seed_of_the_episode_that_was_to_begin(is_native):
    with breaking(1, after=10) as pool:
        first_seed = pool.episode(0).seed
        with pytest.raises(EnvFault, match=r"step 0 .*start\(\) raised RuntimeError: no start") as caught:
            [step(pool, is_native) for _ in range(10)]
        assert caught.value.episode.seed != first_seed


@pytest.mark.parametrize("is_native", [False, True])
def test_an_endless_loop_is_reported_and_ended(is_native, capsys):
    with breaking(8, step_timeout=0.05) as pool, pytest.raises(EnvHang) as caught:
        [step(pool, is_native) for _ in range(5)]
    assert caught.value.cause.startswith("advance() took longer than the step timeout")
    assert f"in the loop at {FILE}" in caught.value.cause
    assert "has been in advance()" in capsys.readouterr().err


@pytest.mark.parametrize(("how", "after"), [(1, 10), (2, 5), (10, 5)])
def test_faults_are_survived_as_in_plain_python(how, after):
    def seen(plain_because):
        source = dataclasses.replace(find_env(Breaks, {"how": how, "after": after}), action_mask=True)
        with open_envs(dataclasses.replace(source, plain_because=plain_because), 3) as pool:
            found = []
            pool.survive = lambda fault: found.append((fault.index, fault.episode.seed, fault.episode.length)) or True
            pool.reset_lost()
            for _ in range(25):
                taken = pool.step(ACTIONS)
                found += [[pool.episode(index).has_failed for index in pool.finished], str(taken.lost)]
                found += [each.tolist() for each in (taken.reward, taken.truncated, taken.next_observation["vector"])]
                pool.reset_finished()
            return found

    assert seen("") == seen("of a test")
    assert sum(isinstance(each, tuple) for each in seen("")) >= 3


def test_a_runs_fault_replays_in_plain_python(capsys):
    settings = {"compiled": True, "action_mask": True, "env_args": {"how": 2}}
    with pytest.raises(reverie.RunError, match=r"advance\(\) raised IndexError") as caught:
        train(f"{FILE}:Breaks", "run", **settings)
    words = str(caught.value).partition("reverie ")[2].splitlines()[0].split()
    status, _, error = cli(capsys, *words)
    assert status == 1
    assert "Reproduced the fault on step 5" in error
    assert table(train(f"{FILE}:Breaks", "survives", max_faults=2, **settings).path)[-1]["faults"] in (2, "2")


@pytest.mark.slow
def test_ctrl_c_ends_an_endless_loop_and_the_run_resumes_exactly(monkeypatch):
    whole = train(f"{FILE}:Hangs", "whole", compiled=True).path
    Path("hang").touch()
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "WARNING_SECONDS", 0.5)
    monkeypatch.setattr(watchdog.Watchdog, "_warn", lambda *_: sent or sent.append(os.kill(os.getpid(), signal.SIGINT)))
    sent = []
    with pytest.raises(KeyboardInterrupt):
        reverie.train(config=whole / "config.toml", out="cut", quiet=True)
    assert CheckpointStore(Path("cut/checkpoints")).newest() == 2 * 49
    Path("hang").unlink()
    reverie.resume("cut", quiet=True)
    assert_same_run(whole, Path("cut"))


TEMPLATE = """
import math, random, time
import numba, numpy as np, reverie
from gymnasium.spaces import Box, Discrete
START = np.zeros(2)
double = numba.vectorize(lambda x: 2 * x)
def apply(function, x): return function(x)
class Task:
    def __init__(self, env): self.env, self.parts = env, [env.cells]
    def pay(self): return self.env.x  # self.task.pay()
    @property
    def gust(self): return np.random.normal()  # self.task.gust
    def __getattr__(self, name): return self.env.x
class Mine(reverie.CompiledEnv):
    observation_space, action_space, max_episode_steps = Box(-9, 9, (1,)), Discrete(2), 5
    def __init__(self):
        self.x, self.cells, self.seen, self.last = 0.0, np.zeros(2), [], None
        self.task = Task(self)
        self.pay = lambda: self.x  # self.pay()
    def start(self, rng):
        {start}
    def advance(self, action, rng):
        {advance}
        return 0.0, False
    def observe(self, out):
        {observe}
"""


@pytest.mark.parametrize(
    ("method", "code", "reason"),
    [
        ("advance", "time.sleep(1)", "numba cannot compile a call to sleep()"),
        ("advance", "self.x = np.random.rand()", "would not follow the seed"),
        ("advance", "self.x = random.gauss(0, 1)", "would not follow the seed"),
        ("advance", "self.x = self.np_random.random()", "not from self.np_random"),
        ("start", "self.cells = rng.uniform(0, 1, size=2)", "each for one number"),
        ("advance", "self.seen.append(action)", "a list cannot be state"),
        ("advance", "self.x = self.cells", "self.x holds one number"),
        ("advance", "self.x += self.typo", "self.typo has no value"),
        ("advance", "self.last = 0.0 if self.last is None else 1.0", "cannot be None"),
        ("advance", "self.x = 1.0 if hasattr(self, 'x') else 2.0", "only to functions of your own"),
        ("advance", "START[0] = 1", "that the constructor puts on self"),
        ("advance", "Mine.count = 1", "only self's own attributes"),
        ("advance", "self.x = self.cells.flat[9]", "'flat' is not checked"),
        ("advance", "import os", "IMPORT_NAME"),
        ("advance", "self.x = self.pay()", "through a closure or another object"),
        ("advance", "self.x = self.task.pay()", "through a closure or another object"),
        ("advance", "self.x = self.task.gust", "would not follow the seed"),
        ("advance", "self.x = self.task.anything", "comes from Task.__getattr__()"),
        ("advance", "self.x = self.task.parts[0][1]", "shares its memory with self.cells"),
        ("advance", "self.x = apply(lambda v: np.random.rand(), 1.0)", "would not follow the seed"),
        ("advance", "self.x = apply(lambda v: v * action, 1.0)", "the variables around it"),
        ("advance", "self.x = double(1.0)", "Remove its decorator"),
        ("advance", "np.lib.stride_tricks.as_strided(self.cells, (4,), (8,))[3] = 1", "as_strided() is not checked"),
        ("advance", "cells = START; cells += 1", "that the constructor puts on self"),
        ("advance", "START.fill(1)", "that the constructor puts on self"),
        ("advance", "np.fill_diagonal(START.reshape(1, 2), 1)", "that the constructor puts on self"),
        ("advance", "np.ascontiguousarray(START)[0] = 1", "that the constructor puts on self"),
        ("advance", "self.cells = START; self.cells += 1", "self.cells is given such an array"),
        ("advance", "grid = np.eye(2); self.cells = grid[:, 0]", "self.cells is given a view that may have gaps"),
        ("advance", "counts = np.zeros(2, int); counts += 0.5", "floats cannot be put into an array of int64"),
        ("advance", "self.x = ~(action > 0)", "Write 'not'"),
        ("advance", "self.x = (self.cells[0] > 0) + (self.cells[1] > 0)", "Put int() around each"),
        ("advance", "self.x = next(cell for cell in self.cells)", "square brackets"),
        ("observe", "out = np.array([self.x])", "write out[:] ="),
    ],
)
def test_code_that_cannot_be_compiled_is_named_by_its_line(method, code, reason, capsys):
    text = TEMPLATE.format(**dict.fromkeys(["start", "advance", "observe"], "pass") | {method: code})
    Path("mine.py").write_text(text)
    status, _, error = cli(capsys, "check", "mine.py:Mine")
    assert status == 2
    marks = (" " * 8 + code, f"# {code.removeprefix('self.x = ')}")  # the line itself, or the one that it calls
    line = next(number for number, line in enumerate(text.splitlines(), 1) if line.endswith(marks))
    assert f"mine.py, line {line}: " in error
    assert reason in error
    assert len(error.splitlines()) == 3


@pytest.mark.parametrize(
    ("start", "advance", "verdict"),
    [
        ("self.x = 0.0", "self.x += 1", "compiled steps match those of plain Python"),
        ("self.x = 3 * rng.integers(1, 3)", "self.x = float(np.uint8(254) + int(self.x) % 7)", "self.x is"),
        ("self.cells = self.cells + 1", "self.x = self.cells[0]", "compiled steps match those of plain Python"),
        ("self.x = 0.3", "self.x = 4 * np.float32(self.x) * (1 - np.float32(self.x))", "compiled steps match"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_check_compares_compiled_steps_with_plain_ones(start, advance, verdict, capsys):
    Path("mine.py").write_text(TEMPLATE.format(start=start, advance=advance, observe="out[0] = self.x"))
    status, output, error = cli(capsys, "check", "mine.py:Mine", "--steps", 50)
    assert verdict in output + error
    assert status == (0 if "match" in verdict else 1)
    assert ("a resumed run will be exact" in output) == (status == 0)
