import gzip
import itertools
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, SMALL, assert_same_run, have_ended, toy, train, wait_until

import reverie
from reverie.tools.sweeps import warm_parent
from reverie.tools.sweeps.job import Job
from reverie.tools.sweeps.progress import Progress

forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
TINY = SMALL["ppo"] | {"agent": "ppo", "steps": 64, "num_envs": 2, "eval_every": 0, "compiled": False, "out": "out"}
# Each run notes what it finds, and then leaves behind all that it can.
UNTIDY = """
import atexit, gzip, json, os, random, signal, sys, threading, time
import gymnasium as gym, numpy as np, psutil, torch

HOME, MADE = os.getcwd(), []
draws = [random.random(), np.random.random(), torch.rand(1).item()]
found = [os.environ.get("LEFT"), HOME, threading.active_count(), hasattr(np, "left"), str(torch.get_default_dtype())]
unclosed, archive = open(f"found-{os.getpid()}", "w"), gzip.open(f"archive-{os.getpid()}", "wt")

def make(does=""):
    if "sweeps" in sys.argv[0] and not MADE:
        MADE.append(1)
        atexit.register(print, "said at exit")
        json.dump({"found": found, "draws": draws, "parent": os.getppid(), "does": does}, unclosed)
        archive.write("whole")
        os.environ["LEFT"] = np.left = "behind"
        threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
        atexit.register(os.chdir, "/")
        atexit.register(torch.set_default_dtype, torch.float64)
        if does == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if does == "edit":
            with open(__file__, "a") as file:
                file.write("# edited")
        if does == "kill_parent":
            assert "warm_parent" in " ".join(psutil.Process().parent().cmdline())
            psutil.Process().parent().kill()
    return gym.make("CartPole-v1")
"""


def untidy_sweep(*deeds):
    Path("untidy.py").write_text(UNTIDY)
    variants = {f"run{index}": {"seed": index, "env_args": {"does": does}} for index, does in enumerate(deeds)}
    result = reverie.sweep(TINY | {"env": "untidy.py:make", "variants": variants}, jobs=1, quiet=True)
    return result, [json.loads(text) for path in Path().glob("found-*") if (text := path.read_text())]


@forks
@pytest.mark.slow
def test_a_warm_run_equals_that_run_alone(capsys):
    settings = {"env": toy("Toy"), "steps": 96, "num_envs": 2, "eval_every": 48, "eval_episodes": 2, "compiled": True}
    variants = {agent: SMALL[agent] | {"agent": agent} for agent in ("ppo", "rainbow")}
    sweep = settings | {"out": "out", "variants": variants, "grid": {"seed": [1, 2]}}
    assert len(reverie.sweep(sweep, jobs=2, quiet=True).finished) == 4
    assert (Path("out/.sweep/.warm.log").read_text(), capsys.readouterr().err) == ("", "")
    for agent in variants:
        assert "tape back end" in Path(f"out/.sweep/{agent},seed=2.log").read_text()
        assert_same_run(f"out/{agent},seed=2", train(out=agent, agent=agent, seed=2, threads=1, **settings))


@forks
@pytest.mark.slow
def test_nothing_of_one_run_reaches_the_next_but_an_edit_stops_it():
    before = psutil.Process().children()
    result, notes = untidy_sweep("", "crash", "", "edit", "")
    assert [path.name for path in result.finished] == ["run0", "run2", "run3"]
    assert "killed, or crashed" in result.failed[Path("out/run1")]
    assert "Segmentation fault" in Path("out/.sweep/run1.log").read_text()
    assert "untidy.py was edited after the sweep began" in result.failed[Path("out/run4")]
    assert len({(path / "run.json").read_text().partition('"hash"')[2][:12] for path in result.finished}) == 1
    assert [note["found"] for note in notes] == [[None, str(Path.cwd()), 2, False, "torch.float32"]] * 3
    assert notes[0]["draws"] == notes[1]["draws"] == notes[2]["draws"]
    (parent,) = {note["parent"] for note in notes}
    assert not psutil.pid_exists(parent)
    assert set(psutil.Process().children()) <= set(before)
    assert Path("out/.sweep/run0.log").read_text().count("said at exit") == 1
    assert sum(gzip.decompress(path.read_bytes()) == b"whole" for path in Path().glob("archive-*")) == 3


@forks
@pytest.mark.slow
def test_the_sweep_goes_on_without_its_warm_parent(capsys):
    result, _ = untidy_sweep("kill_parent", "")
    assert (len(result.finished), result.failed) == (2, {})
    assert "keeps runs warm has ended" in capsys.readouterr().err


@forks
@pytest.mark.slow
def test_a_parent_that_is_still_loading_ends_with_its_sweep():
    Path("sweep.toml").write_text('agent = "ppo"\nenv = "CartPole-v1"\nout = "out"\n[grid]\nseed = [1, 2]')
    with subprocess.Popen([*COMMAND, "sweep", "sweep.toml", "--jobs", "1"]) as driver:
        children = psutil.Process(driver.pid).children
        wait_until(lambda: any(warm_parent.__name__ in child.cmdline() for child in children()))
        pids = [child.pid for child in children()]
        driver.kill()
    wait_until(lambda: have_ended(pids))
    assert not Path("out/seed=1").exists()


@pytest.mark.parametrize(("settings", "system"), [({"threads": 2}, "linux"), ({}, "darwin")])
def test_where_a_fork_is_not_safe_each_run_has_a_new_interpreter(settings, system, monkeypatch):
    started = []
    monkeypatch.setattr(Job, "start", lambda job, gpu: started.append(job) or subprocess.Popen([sys.executable, "-V"]))
    monkeypatch.setattr("reverie.tools.sweeps.starter.sys", type("System", (), {"platform": system}))
    reverie.sweep(TINY | settings | {"env": "CartPole-v1", "grid": {"seed": [1, 2]}}, jobs=1, quiet=True)
    assert len(started) == 2
    assert not Path("out/.sweep/.warm.log").exists()


@pytest.mark.parametrize("taken", [1000, 200])
def test_the_time_left_holds_steady_through_starts_failures_and_resumed_runs(taken):
    """After 30 s of loading, each run takes 3 s to start, and 2 s until it has 1,000 steps or has its return."""
    jobs = [Job(Path(str(index))) for index in range(22)]
    Path(".sweep").mkdir()

    def log(job, step):
        job.folder.mkdir(exist_ok=True)
        (job.folder / "metrics.csv").write_text(f"step,return\n{step},0\n")

    broken, resumed, *usual = jobs
    log(resumed, 1000)
    progress = Progress(dict.fromkeys(jobs, 1000))
    progress.look([], 1)
    assert (progress.position, progress.speed) == (999, 0)
    resumed.note("json").write_text('{"problem": ""}')
    progress.look([broken, resumed], 30)
    ends = []
    for index, job in enumerate(usual):
        for half_seconds in range(1, 11):
            log(job, max(half_seconds - 6, 0) * taken // 4)
            job.note("json").write_text('{"problem": ""}')
            progress.look([job] * (half_seconds == 10), now := 30 + 5 * index + half_seconds / 2)
            if index >= 5:
                ends.append(now + (progress.total - progress.position) / progress.speed)
    assert (progress.position, progress.note) == (22_000, "22/22 runs ended, 1 failed")
    assert ends == pytest.approx([130] * len(ends), rel=0.1)
    assert max(abs(after - before) for before, after in itertools.pairwise(ends)) < 13  # a tenth of the whole


@pytest.mark.parametrize(("code", "status", "said"), [("no licence", 1, "no licence\n"), (None, 0, ""), (3, 3, "")])
def test_a_fork_takes_an_exit_as_python_does(code, status, said, monkeypatch, capsys):
    monkeypatch.setattr("reverie.tools.sweeps.job.main", lambda: sys.exit(code))
    assert (warm_parent._run_job(), capsys.readouterr().err) == (status, said)
