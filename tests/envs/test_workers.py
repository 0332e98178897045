"""Workers keep their pipes and signals to themselves, and leave nothing behind."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import have_ended, toy, wait_until
from toy_envs import Endless, Toy

from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env
from reverie.envs.vector import EnvFault, EnvHang
from reverie.envs.workers import Worker

HUNG_PARENT = """
import sys
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env

pool = EnvPool(find_env(sys.argv[1], {"call": "reset", "after": 0, "how": sys.argv[2]}), 1, workers=1)
pool.reset(0)
"""


def children():
    return [int(pid) for pid in Path("children").read_text().split()]


def test_float64_actions_reach_a_worker_and_the_action_log_as_they_were_meant():
    with EnvPool(find_env(toy("Toy")), 1, workers=1) as pool:
        pool.reset(0)
        assert pool.step(np.ones((1, 1), np.float64)).reward[0] == 1
        assert pool.episodes[0].actions(1).tolist() == [[1]]


def test_an_environment_finds_stdin_empty_and_can_terminate_its_children():
    with EnvPool(find_env(toy("Launcher")), 1, workers=1) as pool:
        pool.reset(0)
        assert pool.step(np.zeros((1, 1))).reward[0] == 0
    assert Path("closed").exists()
    assert have_ended(children())


def test_a_crash_is_seen_although_the_workers_child_has_its_pipe(capfd):
    started = time.monotonic()
    with EnvPool(find_env(toy("Launcher"), {"crash": True}), 1, workers=1) as pool:
        pool.reset(0)
        with pytest.raises(EnvFault, match=r"worker process died.*Segmentation fault"):
            pool.step(np.zeros((1, 1)))
    wait_until(lambda: have_ended(children()))
    assert time.monotonic() - started < 40
    assert "in outcome" in capfd.readouterr().err


def test_a_hung_worker_shows_its_stack_and_closes_its_environments(capsys):
    Path("hang").touch()
    with EnvPool(find_env(toy("Hangs"), {"after": 0}), 1, workers=1, step_timeout=0.5) as pool:
        pool.reset(0)
        with pytest.raises(EnvHang, match="step timeout"):
            pool.step(np.zeros((1, 1)))
    assert "in maybe_hang" in capsys.readouterr().err
    assert Path("closed").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "locked"])
def test_a_hung_worker_does_not_outlive_a_killed_parent(how):
    Path("hang").touch()
    with subprocess.Popen([sys.executable, "-c", HUNG_PARENT, toy("Hangs"), how]) as parent:
        try:
            wait_until(Path("hanging").exists)
            family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert family
    wait_until(lambda: have_ended(family))
    assert Path("closed").exists() == (how == "sleep")


def test_workers_replay_side_by_side_and_report_progress():
    class Slow(Endless):
        def outcome(self, action):
            time.sleep(0.02 * Path("slow").exists())
            return super().outcome(action)

    source = find_env(Slow)
    with EnvPool(source, 2) as pool, EnvPool(source, 2, workers=2) as twin:
        pool.reset(0), pool.reset(1)
        for _ in range(30):
            pool.step(np.ones((2, 1)))
        Path("slow").touch()
        reports = []
        assert twin.restore(pool.get_state(), replay=True, on_progress=lambda *report: reports.append(report)) == []
        # A stretch of 0.25 s has room for at most 14 steps in one process.
        assert max(np.diff([0, *(done for done, _ in reports)])) > 14
        assert reports[-1] == (60, 60)


def test_a_value_that_only_one_side_has_changed_is_named():
    level, untouched, visits = {"size": 1}, [3], []

    class Shares(Toy):
        def outcome(self, action):
            visits.append(untouched[0])
            return level["size"], False, False

    with EnvPool(find_env(Shares), 1, workers=1) as pool:
        pool.reset(0)
        assert pool.diverged_variables() == []
        level["size"] = 2
        assert pool.diverged_variables() == ["level"]
        pool.step(np.zeros((1, 1)))
        assert pool.diverged_variables() == ["level", "visits"]


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
def test_a_schedulers_signal_ends_no_worker_even_while_it_starts(number):
    worker = Worker(find_env(toy("Toy")))
    process = psutil.Process(worker._process.pid)
    try:
        process.send_signal(number)
        worker.grow_to(1)
        worker.envs[0].wait_until_made()
        (guardian,) = process.children()
        for each in (process, guardian):
            each.send_signal(number)
        worker.grow_to(2)
        worker.envs[1].wait_until_made()
        assert not have_ended([guardian.pid])
    finally:
        worker.close()
