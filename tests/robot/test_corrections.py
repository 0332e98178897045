"""An operator's action is the one that is stored, and CQN and SAC take it for a demonstration."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from arm import Arm, Helped
from helpers import CONTINUOUS, SMALL, assert_same_run, drop_checkpoints_after, read_demos, suited, table

import reverie
from reverie.agents.registry import AGENTS, BUILT_IN
from reverie.extend import PPO

both_agents = pytest.mark.parametrize("agent", CONTINUOUS)


def train(name, env=Helped, env_args=None, **settings):
    """Returns the run, and its agent."""
    agents = []

    class Kept(AGENTS[name].agent_class()):
        def warm_up(self):
            agents.append(self)

    env_args = suited(name)[1] | (env_args or {})
    run = reverie.train(
        Kept, env, env_args=env_args, quiet=True, **SMALL[name] | {"steps": 20, "compiled": False} | settings
    )
    return run, agents[0]


def drawable(memory):
    return memory.sample(np.full(200, 0.5), 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(("form", "real_time"), [("hil-serl", False), ("lerobot", True)])
def test_every_agent_stores_the_executed_action(name, form, real_time):
    _, agent = train(name, env_args={"form": form}, steps=10, real_time=real_time)
    stored = (
        agent.rollout.columns["raw_action"][7:9, 0, 0]
        if name == "ppo"
        else agent.replay.memory.arrays["actions"][8:10, 0]
    )
    assert stored.tolist() == [0.75 if name in CONTINUOUS else 2] * 2


@both_agents
def test_corrected_steps_join_the_demonstrations_with_their_true_frames(agent):
    batch = drawable(
        train(agent, frame_stack=2, n_steps=1, **{"cqn": {"imitate_successes": False}}.get(agent, {}))[1].replay.demos
    )
    assert set(batch.actions[:, 0]) == {0.75}
    assert {tuple(row) for row in batch.observations["vector"][:, 1::2]} == {(1, 2), (2, 3)}
    assert len(set(batch.rows)) == 4


def test_ppo_keeps_its_own_draws_in_the_environments_that_were_not_corrected():
    made = []

    def make():
        made.append((Arm if made else Helped)(continuous=True, declares=False))
        return made[-1]

    class Checked(PPO):
        def observe(self, transition):
            if transition.corrected:
                raws.append(self.latest_step.notes["raw_action"][:, 0].copy())
            super().observe(transition)

    raws = []
    reverie.train(Checked, make, steps=100, num_envs=2, log_std_init=2, eval_every=0, quiet=True)
    assert np.array(raws)[:, 0].tolist() == [0.75] * 10
    assert np.abs(raws)[:, 1].max() > 1  # a draw beyond the bounds, which the executed action no longer shows


def test_success_is_reported_at_any_step_at_the_last_and_without_help():
    run, _ = train("rainbow")
    names = ("success_rate", "final_success_rate", "unaided_success_rate", "correction_share")
    assert [float(table(run)[-1][name]) for name in names] == [1, 0.5, 0.5, 0.2]
    result = reverie.evaluate(run, env=Helped, episodes=4)
    assert (result.success_rate, result.final_success_rate, result.unaided_success_rate) == (1, 0.5, 0.5)


def test_a_batch_reports_success_at_the_last_step_and_says_that_it_reads_no_corrections(capsys):
    batch = gym.vector.SyncVectorEnv([lambda: Helped(declares=False)])
    run = reverie.train("ppo", batch, steps=20, n_steps=20, quiet=True)
    assert (table(run)[-1]["success_rate"], table(run)[-1]["final_success_rate"]) == ("1.0", "0.5")
    assert "those of a batch are not read" in capsys.readouterr().err


def test_record_stores_the_executed_action():
    pytest.importorskip("minari")
    env = Helped(continuous=True)
    reverie.record(lambda observation: np.float32([-1]), env=env, out="demos", episodes=2, quiet=True)
    episodes = read_demos("demos", env.observation_space, env.action_space)
    assert episodes[1].actions[:, 0].tolist() == [-0.5, -0.5, 0.75, 0.75, -0.5]


def test_a_correction_that_does_not_fit_is_a_fault():
    with pytest.raises(reverie.RunError, match=r"info\['intervene_action'\] must lie in the action space"):
        train("sac", env_args={"correction": 9})


@pytest.mark.slow
def test_cqn_reaches_a_correction_beyond_its_demonstrations_and_keeps_the_rest():
    """The demonstrations give 0.2 or -0.2 at steps 1, 2 and 5. The operator gives 1.5 at steps 3 and 4."""

    class Counted(Helped):
        observation_space = gym.spaces.Discrete(6)

        def observe(self):
            return self.t

    demos = [{"observations": [0, 1, 4, 5], "actions": [[0.2], [-0.2], [0.2]], "rewards": [1, 1, 1]}] * 5
    sizes = {"hidden_sizes": (32,), "feature_size": 16, "batch_size": 16, "demo_batch_size": 16}
    settings = {"learning_starts": 0, "pretrain_updates": 200, "imitate_successes": False, "lr_schedule": "constant"}
    run, agent = train(
        "cqn", Counted, {"declares": False}, demos=demos, steps=10, num_envs=1, eval_every=0, **sizes, **settings
    )
    policy = reverie.load(run)
    assert [policy(t)[0] for t in range(5)] == pytest.approx([0.2, -0.2, 1.5, 1.5, 0.2], abs=0.1)
    rows = agent.policy.commands.of(torch.from_numpy(agent.replay.demos.arrays["actions"][:3, :1]), {})
    assert rows[:, 0].tolist() == pytest.approx([0.1, -0.1, 0.1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_limited", [False, True])
def test_flow_reaches_a_correction_of_an_action_that_its_demonstrations_never_moved(is_limited):
    """They give 0.2 throughout. The operator gives 1.5 at steps 3 and 4, and it learns while that goes on."""

    class Counted(Helped):
        observation_space = gym.spaces.Discrete(6)

        def observe(self):
            return self.t

    demos = [{"observations": [0, 1, 4, 5], "actions": [[0.2]] * 3, "rewards": [1, 1, 1]}] * 5
    sizes = {"width": 32, "batch_size": 32, "chunk": 1, "play": 1, "n_steps": 1, "candidates": 1, "flow_steps": 4}
    rates = {"learning_rate": 0.01, "online_rate_share": 0.1, "lr_schedule": "constant", "train_freq": 1}
    settings = {"learning_starts": 0, "pretrain_updates": 100, "steps": 10, "num_envs": 1, "log_every": 1}
    settings |= {"max_change": [4]} if is_limited else {}
    run, _ = train("flow", Counted, {"declares": False}, demos=demos, eval_every=0, **sizes, **rates, **settings)
    assert max(float(row["loss_flow"] or 0) for row in table(run)) < 20
    policy = reverie.load(run)
    assert [policy(t)[0] for t in range(5)] == pytest.approx([0.2, 0.2, 1.5, 1.5, 0.2], abs=0.15)


@pytest.mark.slow
@both_agents
def test_a_run_resumes_exactly_in_the_middle_of_a_correction(agent):
    settings = {"steps": 80, "num_envs": 1, "eval_every": 0, "checkpoint_every": 58, "quiet": True, **SMALL[agent]}
    for out in ("whole", "cut"):
        reverie.train(agent, "arm:Helped", env_args={"continuous": True, "declares": False}, out=out, **settings)
    drop_checkpoints_after("cut", 58)
    reverie.resume("cut", quiet=True)
    assert_same_run("whole", "cut")


@both_agents
def test_a_step_by_step_learner_takes_corrections(agent):
    env = Arm(continuous=True)
    learner = reverie.online(agent, env.observation_space, env.action_space, **SMALL[agent])
    for is_correction in (False, True):
        learner.act([0, 0])
        learner.observe(0, [0, 1], action=[1.0 + is_correction * 1.02], is_correction=is_correction)
    learner.reset()
    assert set(drawable(learner._agent.replay.demos).actions[:, 0]) == {1.0}
