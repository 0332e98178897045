import json
import tomllib
from pathlib import Path

import pytest
from helpers import cli, toy, train, weights
from toy_envs import Toy

import reverie
from reverie.agents.registry import AGENTS
from reverie.config.fields import fields_of, parse_count
from reverie.storage.config import RunConfig
from reverie.storage.config_file import read_config_file

TRAIN = ["train", "ppo", "CartPole-v1"]
TINY = ["--steps", "64", "--n-steps", "4", "--eval-every", "0", "--out", "run"]


def saved_config():
    return tomllib.loads(Path("run/config.toml").read_text())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["train"], "Name an agent and an environment"),
        (["train", "pop", "CartPole-v1"], "Did you mean 'ppo'?"),
        (["train", "ppo", "Cartpole-v1"], "Did you mean 'CartPole-v1'?"),
        (["train", "ppo", "CartPole"], "Did you mean 'CartPole-v1'?"),
        (["train", "ppo", "missing.py:make"], "There is no file"),
        (["train", "ppo", "missing:Env-v0"], "Could not import the module 'missing'"),
        (["train", "ppo", toy("Corridoor")], "Did you mean 'Corridor'?"),
        (["train", "ppo", toy("variable_length")], "observation['points'] is a Sequence"),
        ([*TRAIN, "--preset", "mujocco"], "Did you mean 'mujoco'?"),
        ([*TRAIN, "--gama", "0.9"], "Did you mean '--gamma'?"),
        ([*TRAIN, "--gamma", "1.5"], "gamma must be in [0, 1], got 1.5"),
        ([*TRAIN, "--gamma", "nan"], "gamma must be a finite number in [0, 1]"),
        ([*TRAIN, "--gamma"], "expected one argument"),
        ([*TRAIN, "--learning-rate", "-1e-3"], "learning_rate must be greater than 0"),
        ([*TRAIN, "--steps", "0"], "steps must be at least 1"),
        ([*TRAIN, "--steps", "1.5"], "steps must be a whole number"),
        ([*TRAIN, "--steps", "1e99"], "steps must be at most"),
        ([*TRAIN, "--num-envs", "1M"], "num_envs must be in [1, 65536]"),
        ([*TRAIN, "--num-envs", "5k"], "num_envs must be at most 4096 unless the environment is a batch"),
        ([*TRAIN, "--n-steps", "1e12"], "GB of RAM"),
        ([*TRAIN, "--hidden-sizes", "64", "0"], "hidden_sizes must be in [1, 8192]"),
        ([*TRAIN, "--activation", "rellu"], "Did you mean 'relu'?"),
        ([*TRAIN, "--env-arg", "colour=red"], "colour"),
        ([*TRAIN, "--env-arg", "colour"], "KEY=VALUE"),
        ([*TRAIN, "--config", "missing.toml"], "Cannot read the config file"),
        (["train", "ppo", toy("Match"), "--env-arg", "image=[8,8,1]", "--crop-size", "9"], "is 8x8"),
        (["resume", "nowhere"], "does not exist"),
        (["evaluate", "."], "has no config.toml"),
        (["evaluate", ".", "--episodes", "0"], "episodes must be in"),
        (["check", "CartPole-v1", "--replay", "missing.json"], "Cannot read missing.json"),
    ],
)
def test_bad_input_gets_one_clear_message_and_leaves_nothing(words, message, capsys):
    status, _, error = cli(capsys, *words)
    assert status == 2
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().iterdir())


def test_debug_adds_the_traceback(capsys):
    assert "Traceback" in cli(capsys, *TRAIN, "--gamma", "2", "--debug")[2]


@pytest.mark.parametrize("text", ["100000", "100_000", "1e5", "100k", "0.1M", "100K", 1e5])
def test_counts_have_many_spellings(text):
    assert parse_count("steps", text) == 100_000


def test_flags_override_the_file_which_overrides_the_preset(capsys):
    Path("mine.toml").write_text('preset = "mujoco"\nbatch-size = 7\ngamma = 0.5\nnormalize_rewards = true')
    words = [
        "--config",
        "mine.toml",
        "--gamma=0.6",
        "--no-normalize-rewards",
        "--hidden-sizes",
        "8,4",
        "--ent-coef",
        "1e-1",
    ]
    status, printed, _ = cli(capsys, *TRAIN, *TINY, *words)
    assert (status, "with preset mujoco" in printed, "\x1b" in printed) == (0, True, False)
    assert "step 64/64 | " in printed
    expected = {"gae_lambda": 0.95, "vf_coef": 0.25, "batch_size": 7, "gamma": 0.6, "normalize_rewards": False}
    assert saved_config().items() >= (expected | {"hidden_sizes": [8, 4], "ent_coef": 0.1}).items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_file_reads_the_same_however_it_was_saved(encoding, newline):
    Path("mine.toml").write_bytes(f"# café{newline}Num-Envs = 4{newline}gamma\xa0=\xa00.5".encode(encoding))
    assert read_config_file(Path("mine.toml")) == {"num_envs": 4, "gamma": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Unknown setting 'gama' in mine.toml. Did you mean 'gamma'?"),
        ("seed = 1\nsteps = 100k", "line 2"),
        ("gamma = true", "gamma must be a finite number"),
        ("n_steps = 1\nn-steps = 2", "n_steps is given twice"),
        ("#" * 1_000_001, "too large"),
    ],
    ids=range(5),
)
def test_a_mistake_in_a_config_file_is_located(text, message, capsys):
    Path("mine.toml").write_text(text)
    status, _, error = cli(capsys, *TRAIN, "--config", "mine.toml")
    assert (status, message in error, "mine.toml" in error) == (2, True, True)


def test_env_args_reach_the_constructor_of_an_id_from_a_module(capsys):
    cli(capsys, "train", "ppo", "toy_envs:ToyConstant-v0", *TINY, "--env-arg", "length=3", "--env-arg", "reward=.5")
    status, printed, _ = cli(capsys, "evaluate", "run", "--episodes", "2", "--json")
    assert (status, json.loads(printed)) == (0, {"mean_return": 1.5, "returns": [1.5, 1.5], "lengths": [3, 3]})


def test_json_stays_clean_when_the_environment_prints(capsys):
    train(toy("Habits"), "run", env_args={"untidy": True})
    assert json.loads(cli(capsys, "evaluate", "run", "--json")[1])["success_rate"] == 1


def test_out_never_overwrites(capsys):
    before = weights(train(Toy, "run"))
    Path("notes").mkdir()
    Path("notes/thesis.txt").write_text("mine")
    for out, message in [("run", "already holds a run"), ("notes", "not empty"), ("notes/thesis.txt", "Cannot use")]:
        status, _, error = cli(capsys, *TRAIN, "--out", out)
        assert (status, message in error) == (2, True)
    assert weights("run") == before
    assert [train(Toy, None).path.name for _ in range(2)] == ["ppo-Toy-1", "ppo-Toy-2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reverie.train("ppo", "CartPole-v1", gama=0.9), "Did you mean 'gamma'"),
        (lambda: reverie.train("ppo", Toy(), workers=1), "object stays in this process"),
        (lambda: reverie.train("ppo", lambda: 3), "returned a int"),
        (lambda: reverie.train("ppo", lambda shared=Toy(): shared), "same environment twice"),  # noqa: B008
        (lambda: reverie.train("ppo", Toy, env_args={"x": None}), "cannot be stored"),
        (lambda: reverie.resume(train(Toy, "run"), gamma=0.5), "cannot change 'gamma'"),
        (lambda: reverie.load(train(Toy, "run"), best=True), "never evaluated"),
        (lambda: reverie.evaluate(train(Toy, "run"), env="CartPole-v1"), "same spaces"),
    ],
)
def test_python_mistakes_are_input_errors(call, message):
    with pytest.raises(reverie.InputError, match=message):
        call()


def test_a_lambdas_run_asks_for_its_environment_again_in_another_process(capsys):
    config = train(lambda: Toy(), "run").path / "config.toml"
    config.write_text(config.read_text().replace("<lambda>", "<elsewhere>"))
    status, _, error = cli(capsys, "resume", "run", "--steps", "300")
    assert (status, "--env file.py:function" in error) == (2, True)
    assert cli(capsys, "resume", "run", "--steps", "300", "--env", toy("Toy"))[0] == 0


@pytest.mark.parametrize("agent", AGENTS)
def test_presets_are_listed_and_set_only_real_fields(agent, capsys):
    kind, listing = AGENTS[agent], cli(capsys, "presets")[1]
    for name, preset in kind.presets().items():
        assert f"  {name} " in listing
        known = {*fields_of(RunConfig), *fields_of(kind.config_class), "family_env_args", "by_env"}
        assert all(values.keys() <= known for values in (preset.values, *preset.values.get("by_env", {}).values()))


def test_an_id_that_a_file_registers_reaches_the_workers():
    Path("mine.py").write_text(
        "import gymnasium, toy_envs\nclass Mine(toy_envs.Constant): pass\ngymnasium.register('Mine-v0', Mine)"
    )
    assert train("mine.py:Mine-v0", "run", workers=1).episode_return == 5
