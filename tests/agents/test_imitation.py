import csv
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, drop_checkpoints_after, table, train, weights
from toy_envs import Aim, Bandit, Match, Reach, Sampled, Toy, reach_expert

import reverie
from reverie.agents.ppo.gail import REWARDS, discriminator_losses
from reverie.core.demonstration import Demonstration
from reverie.memory.demonstrations import DemonstratedSteps

pytest.importorskip("minari")
PICTURE = {"image": [10, 10, 2]}


def demos(policy, env, episodes=20, **options):
    return reverie.record(policy, env=env, episodes=episodes, out="demos", quiet=True, **options)


def mixed():
    seen = spaces.Dict(camera=spaces.Box(0, 255, (12, 12, 3), np.uint8), joints=spaces.Box(-1, 1, (2,)))
    return Sampled(seen, Aim.action_space)


def aim_expert(observation):
    return {"gear": 7, "force": np.array([12.0, -0.2])}


def test_a_linear_discriminators_losses_are_known():
    slope = {"vector": torch.tensor([3.0, 0]), "actions": torch.tensor([4.0])}  # ‖w‖ = 5, over both inputs
    own, expert = ({"vector": torch.tensor([[x, 1.0]]), "actions": torch.zeros(1, 1)} for x in (-1.0, 2.0))
    losses = discriminator_losses(
        lambda rows: sum(rows[key] @ slope[key] for key in rows), own, expert, torch.tensor([0.3])
    )
    assert losses.gail_penalty.item() == pytest.approx((5 - 1) ** 2)
    assert losses.gail_policy_loss.item() == pytest.approx(math.log(1 + math.exp(-3)))
    assert losses.gail_expert_loss.item() == pytest.approx(math.log(1 + math.exp(-6)), rel=1e-4)
    logit = torch.tensor(math.log(3))  # D = 3/4
    assert [float(form(logit)) for form in REWARDS.values()] == pytest.approx(
        [math.log(4), math.log(3), math.log(0.75)]
    )


@pytest.mark.slow
def test_a_discriminator_cannot_tell_a_policy_from_itself():
    chance = np.random.default_rng(0)
    path = demos(lambda _: int(chance.integers(2)), Toy, episodes=100)
    settings = {"gail_penalty": 0, "gail_hidden_sizes": (8,), "gail_learning_rate": 0.01, "learning_rate": 1e-9}
    row = table(train(Toy, "run", demos=path, gail=True, steps=2048, n_steps=256, gail_updates=40, **settings))[-1]
    assert float(row["gail_expert_score"]) == pytest.approx(0.5, abs=0.02)
    assert float(row["gail_policy_loss"]) + float(row["gail_expert_loss"]) == pytest.approx(2 * math.log(2), abs=0.02)
    assert float(row["gail_entropy"]) == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("env_args", [{}, PICTURE])
def test_gail_copies_an_expert_against_the_reward_and_logs_the_true_return(env_args):
    def always_wrong(observation):
        return int(observation[0] < 0) if observation.ndim == 1 else int(observation[0, 0, 0] > 0)

    path = demos(always_wrong, Match, env_args=env_args)
    settings = {"gail_hidden_sizes": (32,), "gail_learning_rate": 0.01, "gail_penalty": 0.1, "gail_batch_size": 32}
    run = train(
        Match,
        "run",
        demos=path,
        gail=True,
        gail_updates=8,
        steps=1280,
        num_envs=4,
        learning_rate=0.005,
        env_args=env_args,
        **settings,
    )
    assert reverie.evaluate(run, episodes=20).mean_return == 0
    assert run.episode_return < 0.3 < float(table(run)[-1]["gail_reward"])


def test_with_all_weight_on_the_environment_gail_is_plain_ppo():
    mixed_run = train(Toy, "mixed", demos=demos(lambda _: 0, Toy), gail=True, gail_env_weight=1, gail_actions=False)
    plain = train(Toy, "plain")
    assert np.array_equal(*(reverie.load(run).inspect([0.5, 0.5]).hidden for run in (mixed_run, plain)))


@pytest.mark.slow
def test_cloning_alone_solves_a_sparse_task_and_reports_a_held_out_loss():
    run = train(
        Reach,
        "run",
        demos=demos(reach_expert, Reach, 60),
        steps=0,
        bc_epochs=40,
        bc_batch_size=32,
        bc_learning_rate=0.01,
        eval_every=None,
    )
    assert float(table(run, "evaluations.csv")[0]["mean_return"]) == reverie.evaluate(run, episodes=20).mean_return == 1
    with (run.path / "cloning.csv").open() as file:
        first, *_, last = rows = list(csv.DictReader(file))
    assert len(rows) == 40
    assert float(last["held_out_loss"]) < 0.3 * float(first["held_out_loss"])
    assert last["held_out_loss"] != last["loss"]
    assert reverie.resume(run, steps=64, quiet=True).steps == 64


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"distribution": "tanh", "state_dependent_std": True}])
def test_cloning_fits_the_action_as_executed_and_sets_the_spread(settings):
    run = train(
        mixed,
        "run",
        demos=demos(aim_expert, mixed),
        steps=0,
        bc_epochs=60,
        bc_batch_size=16,
        bc_learning_rate=0.01,
        bc_log_std=-3,
        **settings,
    )
    policy, (observation, _) = reverie.load(run, seed=0), mixed().reset(seed=1)
    assert policy(observation)["gear"] == 7
    assert policy(observation)["force"] == pytest.approx([12, -0.2], abs=0.1)
    spread = np.std([policy(observation, greedy=False)["force"][0] for _ in range(300)])
    slope = 1 - 0.5**2 if settings else 1  # of the tanh, at the action's -0.5
    assert spread == pytest.approx(4 * math.exp(-3) * slope, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("shared_network", [False, True])
def test_a_clone_stays_as_it_is_while_the_fresh_critic_learns(shared_network):
    settings = {"demos": demos(aim_expert, mixed), "bc_epochs": 3, "shared_network": shared_network}
    run = train(mixed, "run", steps=0, bc_critic_steps=64, lr_schedule="constant", **settings)
    observation, _ = mixed().reset(seed=1)
    clone = reverie.load(run)
    waited = reverie.load(reverie.resume(run, steps=64, quiet=True))
    assert waited.inspect(observation).value != clone.inspect(observation).value
    assert np.array_equal(waited(observation)["force"], clone(observation)["force"])
    moved = reverie.load(reverie.resume(run, steps=128, quiet=True))
    assert not np.array_equal(moved(observation)["force"], clone(observation)["force"])


@pytest.mark.slow
def test_cloning_then_gail_resume_exactly_from_any_checkpoint_without_the_file(monkeypatch):
    monkeypatch.setattr("reverie.training.checkpointing.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("reverie.storage.checkpoints.KEPT", 100)
    settings = {
        "bc_epochs": 3,
        "gail": True,
        "gail_hidden_sizes": (8,),
        "gail_batch_size": 8,
        "frame_stack": 2,
        "crop_size": 10,
    }
    run = train(mixed, "whole", demos=demos(aim_expert, mixed), steps=128, log_every=24, eval_every=64, **settings)
    shutil.rmtree("demos")
    for number in (2, 3, 60):  # in the cloning, at its end, and in mid-rollout
        broken = shutil.copytree(run, f"broken-{number}")
        drop_checkpoints_after(broken, number)
        assert_same_run(run, reverie.resume(broken, quiet=True))
        assert table(run, "cloning.csv") == table(broken, "cloning.csv")


def test_demonstrated_steps_are_thinned_windowed_and_stacked_within_their_episode():
    episodes = [
        Demonstration(
            {"vector": np.arange(first, first + 21.0)[:, None]},
            np.arange(first, first + 20.0)[:, None],
            np.zeros(20),
            True,
        )
        for first in (100, 200)
    ]
    steps = DemonstratedSteps(stack=3)
    steps.fill(episodes, every=5, window=(0, 0.5), generator=np.random.default_rng(0))
    observations, actions = steps.take(steps.rows)
    ages = actions[:, 0] % 100
    assert (ages[1::2] - ages[::2]).tolist() == [5, 5]
    assert ages.max() < 10
    assert np.array_equal(observations["vector"], actions - np.minimum([2, 1, 0], ages[:, None]))


def test_a_run_starts_from_anothers_actor_with_its_network_and_a_fresh_critic():
    source = train(Bandit, "source", steps=512, activation="relu")
    started = reverie.train("ppo", Bandit, init_from=source, steps=8, quiet=True, eval_every=0)
    old, new = (reverie.load(run) for run in (source, started))
    assert np.array_equal(old([0.3, 0.1]), new([0.3, 0.1]))
    assert old.inspect([0.3, 0.1]).value < new.inspect([0.3, 0.1]).value == 0
    before = weights(source)
    for env, settings, message in [(Bandit, {"hidden_sizes": 9}, "has \\(16,\\)"), (Toy, {}, "same spaces")]:
        with pytest.raises(reverie.InputError, match=message):
            reverie.train("ppo", env, init_from=source, out="refused", **settings)
    with pytest.raises(reverie.InputError, match="its own kind"):
        reverie.train("cqn", Bandit, init_from=source, out="refused")
    assert weights(source) == before
    assert not Path("refused").exists()


def test_only_ppo_can_train_for_no_steps():
    with pytest.raises(reverie.InputError, match="at least 1"):
        train(Toy, "run", "rainbow", steps=0, demos=demos(lambda _: 0, Toy, 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gail": True}, "needs demonstrations"), ({"bc_epochs": 2}, "needs dem"), ({"steps": 0}, "at least 1")],
)
def test_imitation_without_demonstrations_is_refused(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(Toy, "run", **settings)
