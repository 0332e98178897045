"""A call that does not return is reported and can be ended, and no signal loses work."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from forks import Fork
from helpers import SMALL, assert_same_run, flags, toy, train, wait_until
from toy_envs import Hangs, Toy

import reverie
from reverie.envs import watchdog
from reverie.storage.checkpoints import CheckpointStore

STACKS = {"ppo": {"frame_stack": 2}, "rainbow": {"frame_stack": 2}}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.1)


def saved_step(run):
    return CheckpointStore(Path(run, "checkpoints")).newest()


class Signals(Hangs):
    """Sends this process a signal just before the call that would hang."""

    def __init__(self, number=signal.SIGTERM, **options):
        super().__init__(**options)
        self.number, self.calls = number, 0

    def maybe_hang(self, call):
        self.calls += call == self.call
        if call == self.call and self.calls == 31 and not Path("sent").exists():
            Path("sent").touch()
            os.kill(os.getpid(), self.number)
        super().maybe_hang(call)


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
@pytest.mark.parametrize(("call", "after", "step"), [("step", 33, 66), ("reset", 2, 80)])
def test_the_step_timeout_keeps_the_last_whole_step_and_the_run_resumes_exactly(agent, call, after, step, capsys):
    made = []

    class SecondHangs(Hangs):
        def __init__(self, **options):
            super().__init__(call if len(made) % 2 else "", after, **options)
            made.append(self)

    settings = STACKS.get(agent, {}) | {"steps": 128, "compiled": False}
    whole = train(SecondHangs, "whole", agent, **settings)
    Path("hang").touch()
    with pytest.raises(reverie.RunError, match=rf"(?s)environment 1 .*step timeout of 0.2 s.*step {step} is intact"):
        train(SecondHangs, "run", agent, step_timeout=0.2, **settings)
    assert f"Environment 1 has been in {call}()" in capsys.readouterr().err
    Path("hang").unlink()
    assert_same_run(whole, reverie.resume("run", step_timeout=None, quiet=True))


def test_a_slow_step_gets_a_warning_with_its_stack_and_goes_on(monkeypatch, capsys):
    class Dawdles(Toy):
        def outcome(self, action):
            time.sleep(0.4 * (self.t == 3))
            return super().outcome(action)

    monkeypatch.setattr(watchdog, "WARNING_SECONDS", 0.1)
    assert train(Dawdles, "run", steps=8, num_envs=1).finished
    error = capsys.readouterr().err
    assert "Environment 0 has been in step()" in error
    assert "time.sleep(0.4" in error


@pytest.mark.parametrize(("number", "hangs", "step"), [(signal.SIGTERM, True, 60), (signal.SIGHUP, False, 62)])
def test_a_signal_checkpoints_and_closes_even_in_a_hang(number, hangs, step):
    if hangs:
        Path("hang").touch()
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(Signals, "run", env_args={"number": int(number)})
    assert (saved_step("run"), Path("closed").exists()) == (step, True)


def test_a_signal_ends_a_hung_evaluation_and_keeps_the_training():
    made = []

    def factory():
        made.append(Signals(after=30 if made else 10**6))
        made[0].calls = 31
        return made[-1]

    Path("hang").touch()
    with pytest.raises(SystemExit, match="143"):
        train(factory, "run", num_envs=1, eval_every=50)
    assert saved_step("run") == 50


def test_under_nohup_a_hangup_changes_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(Signals, "run", env_args={"number": int(signal.SIGHUP)}).finished
    finally:
        signal.signal(signal.SIGHUP, before)


def test_sigterm_closes_the_environment_of_an_evaluation():
    run = train(Toy, "run", steps=8, num_envs=1)
    with pytest.raises(SystemExit, match="143"):
        reverie.evaluate(run, env=Signals)
    assert Path("closed").exists()


def test_sigterm_closes_a_recording_and_keeps_its_whole_episodes(capsys):
    minari = pytest.importorskip("minari")
    with pytest.raises(SystemExit, match="143"):
        reverie.record(lambda observation: 0, env=Signals, out="demos")
    assert Path("closed").exists()
    assert "The 1 recorded so far" in capsys.readouterr().out
    assert minari.MinariDataset(Path("demos/data").resolve()).total_steps == 20


def shorten_the_waits():
    watchdog.GRACE_SECONDS, watchdog.LAST_RESORT_SECONDS = 0.1, 0.5


def test_sigterm_ends_a_hang_in_native_code_with_a_checkpoint():
    Path("hang").touch()
    words = ["train", "ppo", toy("Hangs"), "--env-arg", "how=native", *flags(SMALL["ppo"]), "--no-compiled"]
    with Fork(*words, "--out", "run", prepare=shorten_the_waits) as child:
        wait_until(Path("hanging").exists)
        with pytest.raises(reverie.InputError, match=f"in use: process {child.pid} on"):
            reverie.resume("run")
        child.terminate()
        error = child.communicate(timeout=60)[1]
    assert (child.returncode, "pthread_mutex_lock" in error, saved_step("run")) == (143, True, 30 * 8)


def test_a_segfault_says_so_and_where():
    crash = "import ctypes; from reverie.cli.main import main; main(['--version']); ctypes.string_at(0)"
    error = subprocess.run([sys.executable, "-c", crash], capture_output=True, text=True).stderr
    assert "Segmentation fault" in error
    assert "string_at" in error


def test_an_agent_whose_decision_cannot_be_saved_starts_new_episodes_after_a_hang(monkeypatch, capsys):
    monkeypatch.setattr("reverie.extend.Algorithm.step_in_flight", lambda agent: None)
    Path("hang").touch()
    with pytest.raises(reverie.RunError, match="step 60 is intact"):
        train(Hangs, "run", step_timeout=0.2, compiled=False)
    Path("hang").unlink()
    assert reverie.resume("run", step_timeout=None, quiet=True).steps == 256
    assert "Every environment starts a new episode" in capsys.readouterr().err
