"""Learning beside the control loop: it never delays an action, and it still learns from every step."""

import gc
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
from arm import CALLS, Arm
from gymnasium import spaces
from helpers import SMALL, flat_weights, suited, table
from toy_envs import Match

import reverie
from reverie.agents.registry import BUILT_IN
from reverie.distributed.process import quick_turns
from reverie.extend import PPO, Rainbow

every_agent = pytest.mark.parametrize("agent", BUILT_IN)


def drive(learner, env, steps):
    observation, rows = env.reset(seed=0)[0], []
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(learner.act(observation))
        rows.append(learner.observe(reward, observation, terminated, truncated))
        if terminated or truncated:
            observation = env.reset()[0]
    return rows


@pytest.mark.slow
@every_agent
def test_every_agent_trains_and_resumes_with_no_step_lost(agent):
    CALLS.clear()
    settings = SMALL[agent] | ({} if agent == "storm" else {"frame_stack": 2})
    env_args = suited(agent)[1] | {"pause": 0.002}
    reverie.train(agent, "arm:Arm", out="run", steps=83, env_args=env_args, real_time=True, quiet=True, **settings)
    before = flat_weights(reverie.load("run")._module)
    assert reverie.resume("run", steps=160, quiet=True).steps == CALLS.count("step") == 160
    assert not flat_weights(reverie.load("run")._module).equal(before)
    assert float(table("run")[-1]["updates_per_step"]) > 0


def test_steps_go_on_while_an_update_is_stuck():
    is_released = threading.Event()

    class Stuck(Rainbow):
        def learn(self):
            assert is_released.wait(60)
            super().learn()

    class Releasing(Arm):
        def report(self, action):
            if self.commands == 400:
                is_released.set()
            return {}

    run = reverie.train(Stuck, Releasing(pause=0.001), steps=420, real_time=True, quiet=True, **SMALL["rainbow"])
    assert run.steps == 420


def test_the_actor_takes_up_what_is_learned():
    class Paced(Match):
        def outcome(self, action):
            time.sleep(0.001)
            return super().outcome(action)

    def has_learned(row):
        return row["episode_return"] > 0.9

    settings = {"n_steps": 64, "batch_size": 64, "learning_rate": 0.01, "log_every": 128, "on_metrics": has_learned}
    run = reverie.train("ppo", Paced(), steps=20_000, real_time=True, quiet=True, **settings)
    assert run.steps < 20_000


def test_a_curriculum_calls_the_machine_from_its_own_thread():
    threads, answers = set(), []

    class Noting(Arm):
        def set_speed(self, speed):
            threads.add(threading.current_thread())
            return speed

    def faster(row, curriculum):
        answers.extend(curriculum.call("set_speed", row["step"]))
        return bool(answers)

    reverie.train("rainbow", Noting(pause=0.002), log_every=10, real_time=True, on_metrics=faster, quiet=True)
    assert (answers[0], threads) == (10, {threading.main_thread()})


def test_an_error_of_the_learner_stops_the_machine():
    class Broken(Rainbow):
        def learn(self):
            raise ZeroDivisionError

    CALLS.clear()
    with pytest.raises(ZeroDivisionError):
        reverie.train(Broken, Arm(pause=0.001), steps=10**6, real_time=True, quiet=True, **SMALL["rainbow"])
    assert CALLS[-1] == "close"


def test_a_subclass_that_acts_in_its_own_way_is_refused():
    class Own(PPO):
        def act(self, observations):
            return super().act(observations)

    with pytest.raises(reverie.InputError, match=r"Own\.act would not be called"):
        reverie.train(Own, Arm, real_time=True)
    with pytest.raises(reverie.InputError, match=r"Own\.act would not be called"):
        reverie.online(Own, Arm.observation_space, spaces.Discrete(2), real_time=True)


@pytest.mark.slow
@every_agent
def test_a_step_by_step_learner_saves_every_step_and_goes_on(agent):
    env, threads = Arm(pause=0.002, **suited(agent)[1]), threading.active_count()
    with reverie.online(agent, env.observation_space, env.action_space, real_time=True, **SMALL[agent]) as learner:
        while not any(row.get("period_mean", 0) >= 0.002 for row in drive(learner, env, 5)):
            assert learner.steps < 20_000
        drive(learner, env, 3)
        learner.reset()
        assert np.isfinite(learner.inspect(np.zeros(2)).value)
        learner.save("saved")
    assert threading.active_count() == threads
    with reverie.Learner.load("saved") as loaded:
        assert loaded._agent.steps == loaded.steps == learner.steps
        drive(loaded, env, 5)
        loaded.freeze()
        assert loaded._agent.steps == learner.steps + 5
        assert drive(loaded, env, 2) == [{}, {}]


def test_a_step_by_step_learner_hears_of_its_threads_error():
    class Broken(Rainbow):
        def learn(self):
            raise ZeroDivisionError

    env = Arm(pause=0.001)
    learner = reverie.online(Broken, env.observation_space, env.action_space, real_time=True, **SMALL["rainbow"])
    with pytest.raises(ZeroDivisionError), learner:
        drive(learner, env, 20_000)


def interpreters_settings():
    return gc.get_threshold(), sys.getswitchinterval()


def real_time_learner():
    spaces_of = (Arm.observation_space, Arm().action_space)
    return reverie.online("rainbow", *spaces_of, real_time=True, compiled=False, **SMALL["rainbow"])


def test_full_collections_of_garbage_are_put_off_but_never_brought_forward():
    before = gc.get_threshold()
    try:
        for own, inside in [(10, 200), (5000, 5000)]:
            gc.set_threshold(700, 10, own)
            with quick_turns():
                assert gc.get_threshold() == (700, 10, inside)
    finally:
        gc.set_threshold(*before)


@pytest.mark.parametrize("frozen_before", [0, 5])
def test_objects_are_thawed_afterwards_unless_the_program_had_frozen_some(frozen_before):
    with mock.patch("gc.get_freeze_count", lambda: frozen_before), mock.patch("gc.unfreeze") as unfreeze:
        with quick_turns():
            unfreeze.assert_not_called()
        assert unfreeze.called == (not frozen_before)


@pytest.mark.parametrize("loop", ["train", "online"])
def test_a_full_collection_of_garbage_waits_until_the_machine_is_at_rest(loop):
    waiting = []

    class Littering(Arm):
        def step(self, action):
            waiting.append(gc.get_count()[2] > 10)
            for _ in range(11):
                gc.collect(1)
            return super().step(action)

    if loop == "train":
        reverie.train("rainbow", Littering, steps=10, real_time=True, compiled=False, quiet=True, **SMALL["rainbow"])
    else:
        with real_time_learner() as learner:
            drive(learner, Littering(), 10)
    assert waiting == [False, True, True, True, True] * 2


def test_the_last_of_two_learners_gives_the_interpreters_settings_back():
    before = interpreters_settings()
    first, second = real_time_learner(), real_time_learner()
    borrowed = interpreters_settings()
    first.close()
    assert interpreters_settings() == borrowed != before
    second.close()
    assert interpreters_settings() == before


def test_so_does_one_whose_closing_is_interrupted():
    before, learner = interpreters_settings(), real_time_learner()
    background = learner._background
    with mock.patch.object(background._thread, "join", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        learner.close()
    background._thread.join()
    assert interpreters_settings() == before
