"""A compiled environment does what its plain self does, however it is stepped, saved or edited."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import compiled_envs
import gymnasium as gym
import numpy as np
import pytest
from compiled_envs import Arrays, Glide, Grid, Nested, Walk
from gymnasium.utils.env_checker import check_env
from helpers import assert_same_run, cli, drop_checkpoints_after, table, train

import reverie
from reverie.core import readings
from reverie.core.masks import MASK
from reverie.core.state import StateMismatch
from reverie.envs.calls import MethodCall
from reverie.envs.compiled import program
from reverie.envs.compiled.pool import CompiledPool
from reverie.envs.opening import open_envs
from reverie.envs.source import find_env

EXAMPLES = Path(__file__).parents[2] / "examples"
ALL = {"action_mask": True, "logged_keys": ("distance", "cost"), "info_keys": ("cost",)}
CASES = [(Walk, ALL), (Glide, {}), (Arrays, {}), (Grid, {}), (Nested, {"action_mask": True})]
every_style = pytest.mark.parametrize(("env", "options"), CASES, ids=[env.__name__ for env, _ in CASES])


def opened(env, count=3, args=None, first=0, **options):
    pool = open_envs(dataclasses.replace(find_env(env, args), **options), count, seed=4, first=first)
    pool.reset_lost()
    return pool


def actions_for(pool, step):
    """Each row's depend only on the step and its own mask."""
    masks = pool.observations.get(MASK)
    rows = [None if masks is None else masks[[row]] for row in range(pool.count)]
    return np.concatenate([pool.action_layout.random(np.random.default_rng(step), 1, mask) for mask in rows])


def summary(episode):
    return episode.seed, episode.length, episode.total_reward, episode.success, episode.final_success


def record(arrays, reached, succeeded, ended):
    seen = [*reached.values(), arrays.reward, arrays.terminated, arrays.truncated]
    return [*map(np.array, [*seen, *arrays.info.values()]), np.array(succeeded), np.array(ended, float)]


def play(pool, steps, is_native=lambda step: False):
    """All that a run would see, as a list of arrays."""
    seen = []
    for step in steps:
        actions = actions_for(pool, step)
        if is_native(step):
            native = pool.native
            native.actions[...] = actions
            with pool.running_natively():
                status = native.call(native.context)
            ended = list(map(summary, pool.after_native(status)))
            seen += record(native, native.next_observations, np.flatnonzero(native.succeeded), ended)
        else:
            before = {key: array.copy() for key, array in pool.observations.items()}
            taken = pool.step(actions)
            np.testing.assert_equal(taken.observation, before)
            ended = [summary(pool.episode(index)) for index in pool.finished]
            seen += record(taken, taken.next_observation, taken.succeeded, ended)
            pool.reset_finished()
        seen += map(np.array, [*pool.observations.values(), list(pool.info_sums.values())])
    return seen


def assert_close(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one.astype(float), other.astype(float), rtol=1e-6, atol=1e-9)


@every_style
def test_compiled_steps_are_the_plain_ones(env, options):
    with opened(env, **options) as compiled, opened(env, plain_because="of a test", **options) as plain:
        assert isinstance(compiled, CompiledPool)
        assert not isinstance(plain, CompiledPool)
        assert_close(play(compiled, range(60)), play(plain, range(60)))


@every_style
def test_a_kernels_steps_are_the_ordinary_ones_bit_for_bit(env, options):
    with opened(env, **options) as mixed, opened(env, **options) as ordinary:
        np.testing.assert_equal(play(mixed, range(60), lambda step: step % 5 > 1), play(ordinary, range(60)))


def test_a_kernel_is_asked_to_return_before_its_records_are_full():
    with opened(Grid, 1024) as pool:
        native, steps, status = pool.native, 0, 0
        with pool.running_natively():
            while not status:
                status, steps = native.call(native.context), steps + 1
        assert len(pool.after_native(status)) == 1024 * (steps // 9) > 0


@pytest.mark.parametrize("env", [Walk, Glide, Arrays, Grid, Nested])
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_is_an_ordinary_gymnasium_environment(env):
    made = env()
    if env in (Walk, Glide):  # Gymnasium wants a reset to forget all, and these count their episodes
        made.start = lambda rng: (setattr(made, "episodes", 0), env.start(made, rng))
    if env is Arrays:
        made.start = lambda rng: (made.__init__(), env.start(made, rng))
    if env is Grid:
        made.start = lambda rng: (made.visits.fill(0), env.start(made, rng))
    check_env(made, skip_render_check=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [
        ("compiled_cartpole.py:CartPole", "CartPole-v1", ("position", "velocity", "angle", "spin")),
        ("compiled_pendulum.py:Pendulum", "Pendulum-v1", ("angle", "speed")),
    ],
)
def test_an_example_matches_gymnasiums_from_the_same_state(ours, theirs, names):
    original = gym.make(theirs)
    original.reset(seed=0)
    with opened(str(EXAMPLES / ours), 1) as pool:
        assert pool.info.time_limit == original.spec.max_episode_steps
        for step in range(150):
            original.unwrapped.state = np.array([pool.attributes(0)[name] for name in names])
            action = actions_for(pool, step)
            observation, reward, terminated, *_ = original.step(pool.action_layout.decode(action[0]))
            taken = pool.step(action)
            np.testing.assert_allclose(taken.next_observation["vector"][0], observation, atol=1e-5)
            assert (taken.reward[0], taken.terminated[0]) == (pytest.approx(reward), terminated)
            if pool.finished:
                original.reset()
            pool.reset_finished()


@pytest.mark.slow
def test_the_quadrotor_passes_the_check(capsys):
    status, output, _ = cli(capsys, "check", EXAMPLES / "compiled_quadrotor.py:Quadrotor", "--steps", 200)
    assert status == 0
    assert "200 compiled steps match" in output


def test_a_rows_episodes_do_not_depend_on_the_number_of_rows():
    def rewards(pool, row):
        return [(pool.step(actions_for(pool, step)).reward[row], pool.reset_finished())[0] for step in range(70)]

    with opened(Walk, 9) as many, opened(Walk, 3) as few, opened(Walk, 1, first=2) as alone, opened(Walk, 1) as other:
        assert rewards(many, 2) == rewards(few, 2) == rewards(alone, 0) != rewards(other, 0)


@every_style
@pytest.mark.parametrize("plain", [(), ("saving",), ("restoring",)], ids=str)
def test_a_restore_in_mid_episode_goes_on_as_if_unbroken(env, options, plain):
    if env is Glide and "saving" in plain:
        pytest.skip("a plain pool cannot snapshot its Body, nor replay what outlasts an episode")
    saving, restoring = (
        {**options, "plain_because": "of a test" * (each in plain)} for each in ("saving", "restoring")
    )
    with opened(env, **saving) as whole, open_envs(dataclasses.replace(find_env(env), **restoring), 3, seed=4) as twin:
        play(whole, range(24))
        assert twin.restore(whole.get_state(), replay=True) == []
        twin.reset_lost()
        for key, sums in whole.info_sums.items():
            twin.info_sums[key][:] = sums
        (assert_close if plain else np.testing.assert_equal)(play(twin, range(24, 50)), play(whole, range(24, 50)))


def test_a_restore_keeps_a_corrected_constant_and_refuses_other_spaces():
    with opened(Walk) as saved, opened(Walk, args={"goal": 7.0}) as corrected, opened(Grid) as other:
        play(saved, range(3))
        assert corrected.restore(saved.get_state(), replay=True) == []
        assert corrected.attributes(1) == saved.attributes(1) | {"goal": 7.0}
        with pytest.raises(StateMismatch):
            other.restore(saved.get_state(), replay=True)


def test_a_restore_into_a_class_with_more_state_replays_the_episodes():
    class Longer(Walk):
        def __init__(self):
            super().__init__()
            self.age = 0

        def advance(self, action, rng):
            self.age += 1
            return super().advance(action, rng)

    with opened(Walk, args={"goal": 3.0}) as saved, open_envs(find_env(Longer), 3, seed=4) as edited:
        for _ in range(4):
            saved.step(np.ones((3, 1), np.float32))
        assert edited.restore(saved.get_state(), replay=True) == []
        assert edited.attributes(2) == saved.attributes(2) | {"age": 4}


def test_a_curriculum_changes_numbers_and_text_and_is_restored():
    call = MethodCall.of("set_level", (2,), {"mode": "windy"})
    with opened(Walk) as compiled, opened(Walk, plain_because="of a test") as plain:
        seen = [(play(pool, range(5)), pool.call(call), play(pool, range(5, 9))) for pool in (compiled, plain)]
        assert seen[0][1] == seen[1][1]
        assert_close(seen[0][2], seen[1][2])
        with open_envs(find_env(Walk), 3, seed=4) as twin:
            twin.restore(compiled.get_state(), replay=True)
            assert twin.episode(0) == compiled.episode(0)
            np.testing.assert_equal(play(twin, range(30)), play(compiled, range(30)))


def test_a_constant_that_changes_during_a_run_is_followed(monkeypatch):
    with opened(Glide) as compiled, opened(Glide, plain_because="of a test") as plain:
        monkeypatch.setitem(compiled_envs.SETTINGS, "drag", 0.7)
        assert_close(play(compiled, range(9)), play(plain, range(9)))


def test_what_a_callback_sets_on_the_class_or_on_an_object_is_followed():
    class Levels(Walk):
        stride = 1.0

        def lengthen(self):
            type(self).stride += 1

    def seen(plain_because):
        made, Levels.stride = [], 1.0
        with opened(lambda: made.append(Levels()) or made[-1], 1, plain_because=plain_because) as pool:
            found = play(pool, range(3))
            for change in (lambda: pool.call(MethodCall.of("lengthen", (), {})), made[0].lengthen):
                change()
                found += play(pool, range(3))
            pool.before_callback()
            made[0].goal = -4.0
            return found + play(pool, range(3))

    assert_close(seen(""), seen("of a test"))


EDITED = """
import reverie, rules
from gymnasium.spaces import Box, Discrete
BONUS = 10
class Edited(reverie.CompiledEnv):
    observation_space, action_space, factor = Box(0, 1, (1,)), Discrete(2), 100
    def start(self, rng): pass
    def advance(self, action, rng): return rules.pay() + BONUS + self.factor, False
    def observe(self, out): pass
"""


def test_every_edit_is_compiled_again_and_nothing_else_is(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    builds = []
    monkeypatch.setattr(program, "Build", lambda *given, real=program.Build: builds.append(1) or real(*given))

    def reward(text, pay):
        Path("edited.py").write_text(text)
        Path("rules.py").write_text(f"def pay():\n    return {pay}\n")
        readings.look_again()
        with opened("edited.py:Edited", 1) as pool:
            return pool.step(np.zeros((1, 1), np.float32)).reward[0], len(builds)

    assert reward(EDITED, 1) == reward(EDITED, 1) == (111, 1)
    assert reward(EDITED, 2) == (112, 2)
    assert reward(EDITED.replace("= 10\n", "= 20\n"), 2) == (122, 3)
    program._programs.clear()  # as in a new process
    assert reward(EDITED.replace(", 100", ", 200"), 2) == (212, 4)
    assert reward(EDITED, 1) == (111, 4)
    for file in tmp_path.rglob("*.code"):
        file.write_bytes(file.read_bytes()[:-1])
    assert reward(EDITED, 2) == (112, 5)


def test_a_registered_one_is_compiled_and_keeps_the_shorter_time_limit(monkeypatch):
    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", Grid, max_episode_steps=4))
    with opened("Grid-v0") as pool:
        assert isinstance(pool, CompiledPool)
        assert [pool.step(actions_for(pool, 0)).truncated.all() for _ in range(4)] == [False, False, False, True]


class Doubled(Walk):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        (Doubled, {}, "a step() of its own"),
        (Walk, {"wrappers": (gym.wrappers.FlattenObservation,)}, "the wrapper FlattenObservation"),
        (Walk(), {}, "it is an object"),
        (Walk, {"is_hardware": True}, "it is hardware"),
    ],
)
def test_what_compiled_code_would_ignore_runs_in_plain_python_and_says_so(env, options, reason):
    with opened(env, 1, **options) as pool:
        assert not isinstance(pool, CompiledPool)
        assert reason in pool.describe()[0]


def test_the_class_needs_neither_torch_nor_numba():
    code = "import sys, compiled, reverie.envs.opening; compiled.Pendulum().reset()"
    code += "; print({'torch', 'numba'} & {*sys.modules})"
    Path("compiled.py").write_text((EXAMPLES / "compiled_pendulum.py").read_text())
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_a_run_with_masks_and_logged_values_resumes_exactly_and_can_be_evaluated(capsys):
    settings = {"compiled": True, "action_mask": True, "log_info": ["cost"], "checkpoint_every": 64, "eval_every": 128}
    whole = train(f"{compiled_envs.__file__}:Walk", "whole", **settings).path
    assert "The environment runs compiled" in cli(capsys, "train", "--config", whole / "config.toml", "--out", "cut")[1]
    drop_checkpoints_after(Path("cut"), 192)
    reverie.resume("cut", quiet=True)
    assert_same_run(whole, Path("cut"))
    assert 0 < float(table(whole)[-1]["info_cost"]) < 0.5
    assert reverie.evaluate(whole, episodes=3).success_rate is not None
    assert reverie.evaluate(lambda observation: 1, env=Walk, episodes=3).success_rate == 1
