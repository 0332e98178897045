import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from helpers import SMALL, cli, needs_gpu, suited, table, weights
from real_habits import Scheduler, Script, vector
from tensor_simulator import Lab
from toy_envs import Aim, Constant, Sampled

import reverie
from reverie.core.codec import HostCodec
from reverie.core.observations import BadObservation
from reverie.envs.opening import open_envs
from reverie.envs.source import find_env
from reverie.envs.spaces import describe_env
from reverie.extend import PPO, Rainbow
from reverie.nn.raw import DeviceCodec

DIALECTS = {
    "next step": functools.partial(vector, "NEXT_STEP"),
    "next step, bare": functools.partial(vector, "NEXT_STEP", bare=True),
    "same step": functools.partial(vector, "SAME_STEP"),
    "disabled": functools.partial(vector, "DISABLED"),
    "isaac": functools.partial(Lab, final="final_obs"),
    "maniskill": functools.partial(Lab, final="final_observation"),
    "mjlab": functools.partial(Lab, auto_reset=False),
}


def train(agent, env, out="run", **settings):
    usual = {"steps": 200, "eval_every": 0, "quiet": True, "compiled": False}
    small = SMALL[agent if isinstance(agent, str) else agent.__mro__[1].__name__.lower()]
    return reverie.train(agent, env, out=out, **usual | small | settings)


def history(make, steps=40):
    """Each environment's first real steps, and its episodes' totals. An action depends on the observation alone."""
    rows, totals = [[], [], []], [[], [], []]
    with open_envs(find_env(make), 3) as pool:
        pool.reset_all()
        for _ in range(2 * steps):
            step = pool.step(pool.observations["vector"].sum(1, keepdims=True) % 2)
            for env in range(3):
                if step.idle is None or not step.idle[env]:
                    arrays = (step.observation["vector"], step.action, step.reward, step.next_observation["vector"])
                    rows[env].append([array[env].tolist() for array in (*arrays, step.terminated, step.truncated)])
            for env in pool.finished:
                totals[env].append((pool.episode(env).total_reward, pool.episode(env).length, env in step.succeeded))
            pool.reset_finished()
    return [each[:steps] for each in rows], [each[:10] for each in totals]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_transitions_and_returns_of_our_pool(dialect):
    numbers = itertools.count()
    expected = history(lambda: Script(next(numbers)))
    assert {(row[4], row[5]) for row in expected[0][0]} == {(False, False), (True, False), (False, True)}
    assert history(DIALECTS[dialect]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
def test_every_agent_learns_the_same_in_our_pool_and_from_a_batch(agent):
    options, numbers = suited(agent)[1], itertools.count()
    pooled = train(agent, lambda: Script(next(numbers), **options), "pool", num_envs=3, preset="vector")
    for dialect in ("same step", "isaac"):
        batched = train(agent, DIALECTS[dialect](**options), dialect, preset="vector")
        assert [row["episode_return"] for row in table(batched)] == [row["episode_return"] for row in table(pooled)]
        ours, theirs = (reverie.load(run)._module.state_dict() for run in (pooled, batched))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("make", [DIALECTS["next step"], Lab], ids=["idle rows", "no final observation"])
def test_no_stored_step_joins_two_episodes_or_bootstraps_from_a_guess(make):
    agents = []

    class Kept(Rainbow):
        def warm_up(self):
            agents.append(self)

    run = train(Kept, make, n_steps=1, gamma=0.5, learning_starts=1000, steps=60)
    rows = agents[0].replay.memory.sample(np.full(500, 0.5), 0.0)
    now, reached = rows.observations["vector"], rows.next_observations["vector"]
    bootstraps = rows.discounts > 0
    assert np.array_equal((reached - now)[bootstraps], np.tile([0, 0, 1], (bootstraps.sum(), 1)))
    assert np.array_equal(rows.returns, rows.actions[:, 0] + (now[:, 2] + 1) / 8)
    assert not bootstraps.all()
    assert agents[0].steps == run.steps


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_ppo_learns_from_no_idle_row_and_counts_none(recurrent):
    seen = []

    class Watching(PPO):
        def loss(self, batch):
            seen.append((batch.observation["vector"], batch.log_prob - batch.old_log_prob))
            return super().loss(batch)

    env = vector("NEXT_STEP", Constant, length=4)
    run = train(Watching, lambda: env, normalize_observations=False, steps=12 * 5)
    assert (run.steps, table(run)[-1]["episodes"], table(run)[-1]["episode_return"]) == (60, "15", "4.0")
    seen.clear()
    settings = {"normalize_observations": False, "n_epochs": 1, "batch_size": 48, "recurrent": recurrent}
    train(Watching, DIALECTS["next step"], "scripted", **settings)
    number, episode, t = torch.cat([rows for rows, _ in seen]).T
    assert (t <= (number + episode) % 4).all()  # a final observation lies one step further
    assert all(log_ratio.abs().max() < 1e-5 for _, log_ratio in seen)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["NEXT_STEP", "SAME_STEP", "lost"])
@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
def test_with_only_time_outs_the_value_is_that_of_an_endless_episode(agent, dialect, capsys):
    env = Lab(Constant, length=3) if dialect == "lost" else vector(dialect, Constant, length=3)
    settings = {"gamma": 0.5, "learning_rate": 1e-2, "lr_schedule": "linear", "compiled": True, "log_every": 100}
    settings |= {"noisy": False, "distributional": False} if agent == "rainbow" else {"n_epochs": 8}
    run = train(agent, env, steps=1500, **settings)
    observation = {"policy": np.zeros(2)} if dialect == "lost" else np.zeros(2)
    assert reverie.load(run).inspect(observation).value == pytest.approx(2, abs=0.05)
    assert capsys.readouterr().err.count("final observation") == (dialect == "lost")


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
@pytest.mark.parametrize("convention", ["info", "method", "observation"])
def test_masks_come_through_every_reset_mode(convention, dialect, capsys):
    make = functools.partial(vector, dialect, Scheduler, convention=convention, choices=[3, 4])
    assert train("rainbow", make, action_mask=True, eval_every=100, eval_episodes=4).finished
    is_unreadable = (convention, dialect) == ("method", "SAME_STEP")
    assert ("last action mask" in capsys.readouterr().err) == is_unreadable


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["next step", "same step", "disabled"])
def test_success_and_logged_keys_are_read_from_the_step_that_ends_an_episode(dialect):
    numbers = itertools.count()
    steps, totals = history(lambda: Script(next(numbers)))
    row = table(train("ppo", DIALECTS[dialect], steps=3000, log_every=3000, log_info=["costs.time"], n_epochs=1))[-1]
    times = [step[3][2] for env in steps for step in env]
    assert float(row["info_costs.time"]) == pytest.approx(np.mean(times), abs=0.03)
    assert float(row["success_rate"]) == pytest.approx(np.mean([each[2] for env in totals for each in env]), abs=0.02)


def test_a_batch_resumes_with_new_episodes_and_says_so(capsys):
    run = train("ppo", Lab, quiet=False, log_info=["log.Episode/height"], frame_stack=2)
    printed = capsys.readouterr().out
    assert printed.count("will not be exact") == printed.count("is not evaluated") == 1
    assert reverie.resume(run, steps=300, quiet=True).steps == 300
    assert capsys.readouterr().err.count("not exact") == 1
    assert table(run)[-1]["info_log.Episode/height"] == "0.5"


@pytest.mark.parametrize("dialect", ["next step", "disabled", "isaac"])
def test_evaluation_on_a_batch_plays_each_row_out(dialect):
    make = functools.partial(DIALECTS[dialect], make=Constant, length=7)
    run = train("ppo", make, steps=48)
    assert reverie.evaluate(run, episodes=7).returns == [7.0] * 7
    assert reverie.evaluate(run, episodes=2, max_episode_steps=4).lengths == [4, 4]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: result[0].__setitem__((2, 1), np.nan), "environment 2 failed.*observation contains NaN"),
        (lambda result: result[1].__setitem__(1, np.inf), "environment 1 failed.*reward is inf"),
        (lambda result: result.__setitem__(2, np.zeros(2, bool)), "terminated must be a number for each of the 3"),
        (lambda result: result.pop(), "returned 4 values"),
        (lambda result: 1 / 0, "step\\(\\) raised ZeroDivisionError"),
    ],
)
def test_a_fault_in_a_batch_names_its_row(spoil, message):
    class Spoiled(VectorWrapper):
        def step(self, actions):
            spoil(result := list(super().step(actions)))
            return result

    with pytest.raises(reverie.RunError, match=f"(?s){message}.*intact"):
        train("ppo", lambda: Spoiled(vector("SAME_STEP")))


def without_mode():
    env = gym.make_vec("CartPole-v1", 2)
    env.metadata = {}
    return env


def in_turns():
    env = gym.make_vec("CartPole-v1", 4)
    env.batch_size = 2
    return env


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (without_mode, {}, "does not say how its episodes restart"),
        (in_turns, {}, "Leave out its batch_size"),
        (Lab, {"num_envs": 8}, "num_envs is 8, but the environment has 3"),
        (DIALECTS["same step"], {"workers": 1}, "Leave out workers"),
        (Lab, {"life_loss_ends_episode": True}, "ends its own episodes"),
    ],
)
def test_what_a_batch_cannot_do_is_refused_before_anything_is_written(make, settings, message, tmp_path):
    with pytest.raises(reverie.InputError, match=message):
        train("ppo", make, **settings)
    assert not (tmp_path / "run").exists()


def test_a_large_batch_gets_the_preset_for_it_and_its_policy_takes_a_batch():
    env = gym.make_vec("CartPole-v1", 256)
    run = reverie.train("ppo", env, steps=7000, hidden_sizes=[16], quiet=True)
    assert 'preset = "batched"' in (run.path / "config.toml").read_text()
    policy, observations = reverie.load(run), env.reset(seed=0)[0]
    actions = policy.batch(observations)
    assert env.action_space.contains(actions)
    assert actions.tolist() == [policy(each) for each in observations]
    assert torch.equal(policy.batch(torch.tensor(observations)), torch.tensor(actions))


@pytest.mark.slow
def test_ale_pys_own_vector_environment_trains_in_both_its_modes():
    games = pytest.importorskip("ale_py.vector_env")
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        options = {"img_height": 16, "img_width": 16, "max_num_frames_per_episode": 80, "noop_max": 0}
        env = games.AtariVectorEnv("breakout", 2, autoreset_mode=mode, num_threads=1, **options)
        assert int(table(train("ppo", env, mode.name, steps=100))[-1]["episodes"]) >= 4


def test_check_describes_a_batch(capsys):
    status, printed, _ = cli(capsys, "check", "tensor_simulator:Lab", "--steps", 30)
    assert status == 0
    for words in ("a batch of 3, in tensors on cpu", "final observation", "log.Episode/height", "will not be exact"):
        assert words in printed


def test_the_codec_for_a_device_agrees_with_the_hosts():
    seen = spaces.Dict(
        arm=spaces.Box(-1, 1, (2, 3), np.float64),
        camera=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        gears=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 4])]),
    )
    layouts = describe_env(Sampled(seen, Aim.action_space)).layouts(False)
    host, device = HostCodec(*layouts), DeviceCodec(*layouts, torch.device("cpu"))
    raw = gym.vector.utils.batch_space(seen, 4).sample()
    tensors = torch.utils._pytree.tree_map(torch.tensor, raw)
    found = device.observations(tensors, 4)
    tensors["camera"].zero_()
    torch.testing.assert_close(found, {key: torch.tensor(array) for key, array in host.observations(raw, 4).items()})
    rows = layouts[1].random(np.random.default_rng(0), 4)
    expected = {key: torch.tensor(array) for key, array in host.actions(rows).items()}
    torch.testing.assert_close(device.actions(torch.tensor(rows)), expected, check_dtype=False, rtol=1e-6, atol=1e-6)
    tensors["gears"][0][3] = 5
    with pytest.raises(BadObservation, match="is 5, outside its space") as caught:
        device.observations(tensors, 4)
    assert caught.value.row == 3


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"lr_schedule": "adaptive"}, {"recurrent": "lstm", "frame_stack": 2}])
def test_ppo_keeps_a_simulators_observations_and_actions_as_tensors(settings, monkeypatch):
    """The CPU stands in for a GPU, and every tensor that is read as an array counts as brought to the host."""
    make = functools.partial(Lab, count=5, final="final_obs", continuous=True)
    on_host = train("ppo", make, "host", **settings)
    monkeypatch.setattr("reverie.training.session.share_a_gpu", lambda *_: True)
    read, to_numpy = set(), torch.Tensor.numpy

    class Watched(PPO):
        def act(self, observations):
            monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor: read.add(tensor.shape) or to_numpy(tensor))
            assert isinstance(observations["vector"], torch.Tensor)
            return super().act(observations)

        def get_state(self):  # a checkpoint has to read everything
            monkeypatch.setattr(torch.Tensor, "numpy", to_numpy)
            return super().get_state()

    monkeypatch.setattr("reverie.envs.batched.adapter.to_host", lambda tensor: to_numpy(tensor))
    kept = train(Watched, make, "kept", **settings)
    assert {shape for shape in read if 0 not in shape} <= {
        (),
        (5,),
        (16, 5),
        (80,),
    }  # diagnostics; rewards and flags; a rollout's values and targets
    assert weights(kept) == weights(on_host)
    assert reverie.resume(kept, steps=300, quiet=True).steps == 300


@needs_gpu
@pytest.mark.parametrize("agent", SMALL)
def test_every_agent_takes_a_simulator_on_a_gpu(agent):
    make = functools.partial(Lab, device="cuda", **suited(agent)[1])
    run = train(agent, make, compiled=True)
    assert '"device": "cpu"' not in (run.path / "run.json").read_text()
    assert reverie.resume(run, steps=300, quiet=True).finished


@pytest.mark.parametrize("is_finite", [False, True])
def test_the_time_limit_of_a_finite_horizon_is_a_termination_but_no_success(is_finite):
    env = Lab(Constant, length=1, final="final_obs")
    env.cfg.is_finite_horizon = is_finite
    with open_envs(find_env(env), 3) as pool:
        pool.reset_all()
        step = pool.step(np.zeros((3, 1), np.float32))
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([is_finite] * 3, [not is_finite] * 3)
    assert step.succeeded == ()
