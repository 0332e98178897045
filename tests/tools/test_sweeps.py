import itertools
import json
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import COMMAND, SMALL, assert_same_run, cli, have_ended, toy, train, wait_for_rows, wait_until
from toy_envs import Toy

import reverie
from reverie.extend import PPO
from reverie.tools.sweeps import driver, engines
from reverie.tools.sweeps.file import Sweep
from reverie.tools.sweeps.job import Job
from reverie.tools.sweeps.starter import Starter

TINY = SMALL["ppo"] | {"steps": 256, "num_envs": 2, "eval_every": 0, "compiled": False}
GRID = 'agent = "ppo"\nenv = "CartPole-v1"\nsteps = 1000\n[grid]\nseed = [1, 2]\nn_steps = [100, 200]\n'


def write(env, tables, **settings):
    lines = [f"{key} = {json.dumps(value)}" for key, value in (TINY | settings).items()]
    Path("sweep.toml").write_text("\n".join(['agent = "ppo"', f"env = '{env}'", 'out = "out"', *lines, tables]))
    return "sweep.toml"


def plans_of(text):
    Path("sweep.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Sweep.read(Path("sweep.toml")).plans()


@pytest.mark.parametrize(
    "saved",
    [
        GRID.encode("utf-8-sig"),
        GRID.replace("\n", "\r\n").encode("utf-16"),
        GRID.replace("1000", "1e3").replace("100,", "1e2,").replace("n_steps", "N-Steps").replace("[grid]", "[Grid]"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert plans_of(saved) == plans_of(GRID)
    assert list(plans_of(saved))[:2] == ["seed=1,n_steps=100", "seed=1,n_steps=200"]


def test_agents_environments_and_variants_multiply_without_repeats():
    plans = plans_of(
        '[grid]\nagent = ["ppo", "rainbow"]\nenv = ["CartPole-v1", "Acrobot-v1"]\ndouble = [true, false]\n'
        "[variants]\nusual = {}\nshort = { gamma = 0.5 }\nagain = {}"
    )
    assert len(plans) == 2 * (2 + 4)
    assert plans["short,agent=rainbow,env=Acrobot-v1,double=false"].agent.gamma == 0.5
    assert plans["usual,agent=ppo,env=CartPole-v1"].run.threads == 1


def test_any_value_gives_a_safe_folder_name_of_its_own():
    plans = plans_of(
        f"agent = 'ppo'\nenv = '{toy('Faulty')}'\n[grid]\nenv_args.fault = ['../a', '..\\a', '$(a)', '{'x' * 300}']"
    )
    assert len(plans) == 4
    assert all(len(name) < 130 and not set(name) & set("/\\$(") for name in plans)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRID + "gama = [0.9]", "Did you mean 'gamma'"),
        (GRID + "gamma = [0.9, 1.5]", "gamma must be in"),
        (GRID + "gamma = 0.9", "must be a list"),
        (GRID + "gamma = [0.9", "not valid TOML"),
        (GRID + "env = ['CartPole-v1', 'CartPol-v1']", "Did you mean 'CartPole-v1'"),
        (GRID + "out = ['a', 'b']", "cannot vary"),
        (GRID + "".join(f"{key} = {list(range(1, 999))}\n" for key in "abcd"), "the limit is 5,000"),
        (GRID.replace('agent = "ppo"', ""), "names no agent"),
        (GRID.partition("[grid]")[0], "nothing to vary"),
        (GRID + "[search]\ngamma = { low = 0.5, high = 2 }", "gamma must be in"),
        (GRID + "[search]\ngamma = { from = 0.5 }", "a range such as"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_before_any_run(text, message, capsys):
    if "[search]" in text:
        pytest.importorskip("optuna")
    Path("sweep.toml").write_text(text)
    status, _, errors = cli(capsys, "sweep", "sweep.toml")
    assert status == 2
    assert message in errors
    assert "sweep.toml" in errors
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_failure_stops_no_other_run_and_a_second_sweep_does_only_what_is_left(capsys):
    variants = f"[variants.broken]\nenv = '{toy('Faulty')}'\nenv_args.fault = 'raise'\nsteps = 2000\n[variants.sound]"
    status, printed, errors = cli(capsys, "sweep", write(toy("Toy"), variants, checkpoint_every=50), "--jobs", 1)
    assert status == 1
    assert "1 of 2 runs are finished" in printed
    assert "out/broken: " in errors
    assert "the motor is on fire" in errors
    assert_same_run("out/sound", train(toy("Toy"), "alone"))
    log = Path("out/.sweep/sound.log").read_text()
    Path("fixed").touch()
    result = reverie.sweep("sweep.toml", quiet=True)
    assert (len(result.finished), result.failed) == (2, {})
    assert Path("out/.sweep/sound.log").read_text() == log
    assert_same_run("out/broken", train(toy("Faulty"), "unbroken", env_args={"fault": "raise"}, steps=2000))
    status, _, errors = cli(capsys, "sweep", write(toy("Toy"), variants, gamma=0.5))
    assert (status, "was run with gamma = 0.99" in errors) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "number"), [([0], signal.SIGKILL), ([0, 1], signal.SIGKILL), ([0, 1], signal.SIGINT)]
)
def test_runs_checkpoint_and_stop_when_their_sweep_is_killed(seeds, number):
    """One run starts in a new interpreter, and two from a warm parent."""
    file = write("CartPole-v1", f"[grid]\nseed = {seeds}", steps=10**9, checkpoint_every=0)
    parent = subprocess.Popen([*COMMAND, "sweep", file, "--jobs", "1"])
    wait_for_rows(parent, "out/seed=0", 5)
    children = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
    assert len(children) == (len(seeds) if sys.platform == "linux" else 1)
    parent.send_signal(number)
    assert parent.wait() == {signal.SIGKILL: -9, signal.SIGINT: 130}[number]
    wait_until(lambda: have_ended(children))
    assert len(list(Path("out/seed=0/checkpoints").glob("step-*.json"))) == 2
    assert not Path("out/seed=1").exists()


@pytest.mark.slow
def test_through_submitit_a_preempted_job_checkpoints_requeues_and_ends_the_same():
    pytest.importorskip("submitit")
    file = write("CartPole-v1", "[grid]\nseed = [0]\n[slurm]\ncluster = 'local'", steps=3000, checkpoint_every=0)
    parent = subprocess.Popen([*COMMAND, "sweep", file, "--engine", "slurm"])
    wait_for_rows(parent, "out/seed=0", 5)
    descendants = psutil.Process(parent.pid).children(recursive=True)
    next(child for child in descendants if "reverie.tools.sweeps.job" in child.cmdline()).parent().send_signal(
        signal.SIGUSR2
    )
    assert parent.wait(400) == 0
    log = Path("out/.sweep/seed=0.log").read_text()
    assert "Stopped, with a checkpoint" in log
    assert "Resuming from step" in log
    assert_same_run("out/seed=0", train("CartPole-v1", "alone", steps=3000))


@pytest.mark.slow
def test_a_search_finds_the_better_setting_and_repeats_its_own_choices(monkeypatch):
    pytest.importorskip("optuna")
    started = []

    def in_this_process(self, jobs):
        for job in jobs:
            started.append(job.folder.name)
            reverie.train(config=job.note("toml"), out=job.folder, quiet=True)
            job.note("json").write_text('{"problem": ""}')
            yield [job]

    monkeypatch.setattr(driver.LocalEngine, "run", in_this_process)
    space = "[grid]\nseed = [1, 2]\n[search]\ntrials = 12\nenv_args.reward = { low = 0.0, high = 1.0 }\n"
    space += "hidden_sizes = [[4], [4, 4]]\nn_epochs = { low = 1, high = 3 }"
    first = reverie.sweep(write(toy("Constant"), space, steps=32), quiet=True)
    rewards = [
        float(line[9:])
        for path in Path("out").glob("*/config.toml")
        for line in path.read_text().splitlines()
        if line.startswith("reward = ")
    ]
    assert first.best["env_args.reward"] == max(rewards) > min(rewards)
    assert reverie.sweep("sweep.toml", quiet=True).best == first.best
    assert len(started) == len(first.finished) == 24
    best = first.study.best_trial
    assert best.params["env_args.reward"] == pytest.approx(max(rewards), rel=1e-3)
    assert best.params["hidden_sizes"] == str(first.best["hidden_sizes"])
    assert list(Path("out").glob(best.user_attrs["name"] + ",*"))
    assert "<svg" in first._repr_html_()


@pytest.mark.slow
def test_a_dict_with_pythons_own_values_is_the_same_sweep_as_its_file():
    grid = {"seed": range(1, 3), "n_steps": np.array([100, 200])}
    settings = {"agent": PPO, "env": "CartPole-v1", "steps": np.int64(1000), "out": Path("out"), "grid": grid}
    assert Sweep.of(settings, "it").plans() == plans_of(GRID)
    result = reverie.sweep(settings | TINY | {"env": Toy, "grid": {"seed": (1,)}}, quiet=True)
    assert_same_run(*result.finished, train(Toy, "alone", seed=1))
    for sweep, message in [(settings | {"env": lambda: Toy()}, "could not import this env"), (3, "not a int")]:
        with pytest.raises(reverie.InputError, match=message):
            reverie.sweep(sweep)


def test_each_local_job_gets_the_gpu_that_has_the_fewest(monkeypatch):
    given = {}

    def start(words, env, **_):
        name = Path(words[3]).name
        given[name] = env["CUDA_VISIBLE_DEVICES"]
        return types.SimpleNamespace(poll=lambda: 0 if name == "b" or "d" in given else None, communicate=lambda: None)

    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    monkeypatch.setattr(subprocess, "Popen", start)
    jobs = [Job(Path(name)) for name in "abcd"]
    Path(".sweep").mkdir()
    for job in jobs:
        job.note("toml").touch()
    list(engines.LocalEngine(Starter(pytest.fail), 3, driver.visible_gpus()).run(jobs))
    assert given == {"a": "3", "b": "5", "c": "3", "d": "5"}


@pytest.mark.parametrize(
    ("options", "warning"), [({}, 150), ({"timeout_min": 2}, 60), ({"slurm_signal_delay_s": 40}, 40)]
)
def test_slurm_warns_early_enough_for_the_checkpoint(options, warning, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setattr("shutil.which", lambda name: name)
    engine = engines.SlurmEngine(options, Path("notes").absolute(), None)
    assert f"--signal=USR2@{warning}\n" in engine._executor()._executor._make_submission_file_text("true", "id")
    assert engine.grace < warning


@pytest.mark.parametrize("pause", ["SUSPENDED", "REQUEUE_HOLD", "CONFIGURING", "STOPPED", "A_FUTURE_STATE"])
@pytest.mark.parametrize("end", ["COMPLETED", "CANCELLED by 1000", "OUT_OF_MEMORY"])
def test_a_slurm_job_ends_only_in_a_final_state(pause, end, monkeypatch):
    slurm = pytest.importorskip("submitit.slurm.slurm")
    states = ["RUNNING", pause, pause, "RUNNING", end]
    clock = [0.0]
    handle = slurm.SlurmJob(Path("submitit"), "7_0")
    executor = types.SimpleNamespace(map_array=lambda *_: [handle])
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(engines.SlurmEngine, "_executor", lambda self: executor)
    monkeypatch.setattr(handle, "cancel", lambda check: None)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: f"JobID|State\n7_0|{states.pop(0)}\n".encode())
    monkeypatch.setattr(time, "sleep", lambda _: clock.append(clock[-1] + 61))  # sacct is asked once a minute
    monkeypatch.setattr(time, "time", lambda: clock[-1])
    job = Job(Path("a"))
    polls = engines.SlurmEngine({}, Path("notes").absolute(), None).run([job])
    assert list(itertools.islice(polls, 9)) == [[], [], [], [], [job]]
