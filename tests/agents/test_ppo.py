"""PPO's loss by hand, the tape against eager PyTorch, and what must hold on both."""

import json
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    assert_same_next_update,
    collect,
    flat_weights,
    kept_optimisers,
    make_agent,
    moments_of,
    needs_gpu,
    shake,
    table,
    train,
)
from toy_envs import Constant, Match, Sampled

import reverie
from reverie.agents.ppo.config import PPOConfig
from reverie.compiler.inputs import as_tensors
from reverie.extend import PPO, Batch, PPOBatch

SEEN = spaces.Dict(x=spaces.Box(-30, 30, (5,)), k=spaces.Discrete(3))
BOX = spaces.Box(-2, 2, (3,))
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 5]), BOX, spaces.Box(-np.inf, np.inf, (1,))])
CASES = {
    "discrete": (spaces.Discrete(4), {"ent_coef": 0.1}),
    "gaussian": (BOX, {"clip_range_vf": 0.05, "normalize_rewards": True, "normalize_values": False}),
    "shared relu": (MIXED, {"shared_network": True, "activation": "relu", "ent_coef": 0.1, "max_grad_norm": 0}),
    "tanh elu": (MIXED, {"distribution": "tanh", "state_dependent_std": True, "activation": "elu", "ent_coef": 0.1}),
    "linear": (MIXED, {"hidden_sizes": (), "normalize_advantage": False, "normalize_observations": False}),
    "deep": (BOX, {"hidden_sizes": (7, 33, 5), "advantage_scope": "rollout", "frame_stack": 3}),
    "slow actor": (MIXED, {"actor_update_every": 2, "critic_learning_rate": 1e-2, "shared_network": True}),
    "normed gelu": (MIXED, {"activation": "gelu", "layer_norm": True, "weight_decay": 0.1}),
    "clipped apart": (BOX, {"max_grad_norm": 0.01, "critic_max_grad_norm": 0.02}),
    "last row alone": (spaces.MultiBinary(3), {"batch_size": 29, "lr_schedule": "linear", "clip_schedule": "linear"}),
}


def agent_for(actions, compiled, **settings):
    usual = {"n_steps": 10, "batch_size": 12, "n_epochs": 3, "hidden_sizes": (16, 16), "learning_rate": 3e-3}
    config = PPOConfig(**(usual | settings))
    agent, pool = make_agent(PPO, config, lambda: Sampled(SEEN, actions), compiled=compiled, total_steps=120)
    return agent, pool


def adams(agent, key):
    return moments_of(kept_optimisers(agent)["optimiser"], key)


def test_the_loss_by_hand():
    log_prob = torch.tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    batch = PPOBatch(
        rows=Batch({}, "cpu"),
        observation={},
        action=torch.zeros(4, 3),
        distribution=types.SimpleNamespace(entropy=lambda: torch.tensor([1.0, 2, 3, 6])),
        log_prob=log_prob,
        old_log_prob=torch.zeros(4),
        advantage=torch.tensor([2.0, -2, -2, 2]),
        value=torch.tensor([1.0, 1, 0.1, 0]),
        old_value=torch.zeros(4),
        target=torch.tensor([2.0, -1, 0.1, 0]),
        clip_range=torch.tensor(0.2),
    )
    terms = agent_for(BOX, False, clip_range_vf=0.5, vf_coef=0.25, ent_coef=0.1)[0].loss(batch)
    assert terms["policy"].item() == pytest.approx(-(1.2 * 2 - 0.8 * 2 - 1.5 * 2 + 0.5 * 2) / 4)
    assert terms["value"].item() == pytest.approx(0.25 * (1.5**2 + 2**2) / 4)  # the clipped error, then the plain one
    assert terms["entropy"].item() == pytest.approx(-0.1 * 3)
    terms["policy"].backward()
    # No push past the clip range in the advantage's direction; otherwise -ρA/4.
    assert log_prob.grad.tolist() == pytest.approx([0, 0, 0.75, -0.25])


def test_the_kl_and_the_clipped_share_by_hand():
    agent, pool = agent_for(BOX, False, n_epochs=1, batch_size=30)
    collect(agent, pool, 10)
    agent.rollout.columns["old_log_prob"] -= np.log(np.repeat(np.float32([1.5, 0.5, 1, 1, 1]), 2))[:, None]
    agent.update()
    metrics = agent.take_metrics()
    assert metrics["approx_kl"] == pytest.approx(-np.log(1.5 * 0.5) / 5, rel=1e-4)
    assert metrics["clip_fraction"] == pytest.approx(0.4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_tape_and_eager_agree_on_actions_metrics_weights_and_gradients(case):
    actions, settings = CASES[case]
    (tape, tape_pool), (eager, eager_pool) = (agent_for(actions, flag, **settings) for flag in (True, False))
    initial = flat_weights(tape.policy)
    collect(tape, tape_pool, 29, learn=True)
    collect(eager, eager_pool, 29, learn=True)
    assert (tape.setup.backend.name, eager.setup.backend.name) == ("tape", "eager")
    for name in ("action", "raw_action", "old_log_prob", "value"):
        np.testing.assert_allclose(tape.rollout.columns[name], eager.rollout.columns[name], rtol=1e-3, atol=1e-3)
    assert tape.take_metrics() == pytest.approx(eager.take_metrics(), rel=1e-3, abs=1e-4)
    assert (flat_weights(tape.policy) - initial).abs().max() > 0.01
    torch.testing.assert_close(flat_weights(tape.policy), flat_weights(eager.policy), rtol=0, atol=1e-4)
    collect(tape, tape_pool, 1)
    shake(tape.policy, 0.05)  # so that some ratios are clipped
    assert_same_next_update(tape, eager, PPO.update)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_first_minibatch_has_ratio_one(compiled):
    agent, pool = agent_for(MIXED, compiled, n_epochs=1, batch_size=30, distribution="tanh")
    collect(agent, pool, 30, learn=True)
    metrics = agent.take_metrics()
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert metrics["clip_fraction"] == 0


@pytest.mark.parametrize("rescore", [True, False])
def test_random_crops_start_at_ratio_one_only_if_rescored(rescore):
    config = PPOConfig(n_steps=8, n_epochs=1, crop_size=6, rescore_crops=rescore, clip_range=1e-5)
    agent, pool = make_agent(PPO, config, lambda: Match(image=(12, 12, 3)), compiled=False)
    collect(agent, pool, 16, learn=True)
    assert (agent.take_metrics()["clip_fraction"] == 0) == rescore


@pytest.mark.parametrize("compiled", [True, False])
def test_the_actor_steps_on_every_kth_minibatch_and_at_its_own_rate(compiled):
    agent, pool = agent_for(BOX, compiled, actor_update_every=4, learning_rate=1e-6, critic_learning_rate=1e-2)
    before = [flat_weights(torso) for torso in (agent.policy.torso, agent.policy.critic_torso)]
    collect(agent, pool, 20, learn=True)
    steps = [adams(agent, "step")[f"{head}.bias"] for head in ("actor_head.linear", "critic_head")]
    assert steps == [4, 18]  # 2 updates x 3 epochs x 3 minibatches (12 + 12 + 6 rows)
    assert 0 < (flat_weights(agent.policy.torso) - before[0]).abs().max() < 1e-5
    assert (flat_weights(agent.policy.critic_torso) - before[1]).abs().max() > 1e-2


def test_each_row_is_used_once_in_an_epoch():
    (agent, pool), used = agent_for(BOX, False, n_epochs=1), []
    agent.loss = lambda batch: used.append(batch.rows.value) or PPO.loss(agent, batch)
    collect(agent, pool, 10, learn=True)
    assert sorted(torch.cat(used).tolist()) == sorted(agent.rollout.columns["value"].ravel().tolist())


def test_target_kl_skips_the_remaining_epochs():
    agent, pool = agent_for(BOX, False, target_kl=1e-9, n_epochs=10)
    collect(agent, pool, 10, learn=True)
    assert adams(agent, "step")["critic_head.bias"] == 3


def test_an_abandoned_episode_counts_as_truncated():
    agent, pool = agent_for(BOX, False)
    collect(agent, pool, 2)
    agent.abandon(1, pool.observations)
    assert agent.rollout.truncated[1].tolist() == [False, True, False]
    value = agent.policy.critic_output(agent.policy.prepare(as_tensors(pool.observations, "cpu")))[1].item()
    pool.reset(1)
    collect(agent, pool, 8)
    steps = agent.rollout.take()
    assert steps.next_value[1, 1] == value != steps.value[2, 1]


@needs_gpu
def test_cuda_agrees_with_the_cpu():
    config, results = PPOConfig(n_steps=10, batch_size=12, n_epochs=2), []
    for device in ("cpu", "cuda"):
        agent, pool = make_agent(PPO, config, lambda: Sampled(SEEN, MIXED), device=device)
        collect(agent, pool, 20, learn=True)
        results.append(flat_weights(agent.policy))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("compiled", [True, False])
def test_frame_stacks_never_cross_an_episodes_start(compiled):
    config = PPOConfig(frame_stack=3)
    agent, _ = make_agent(PPO, config, lambda: Sampled(spaces.Box(0, 99, (1,)), BOX), num_envs=2, compiled=compiled)
    carried = agent.acting.carried

    def step(first, second):
        stacks = carried.push({"vector": np.float32([[first], [second]])})
        carried.record(np.zeros((2, 3), np.float32))
        return stacks["vector"].tolist()

    assert step(1, 11) == [[1, 1, 1], [11, 11, 11]]
    step(2, 12)
    assert carried.peek({"vector": np.float32([[3], [13]])})["vector"].tolist() == [[1, 2, 3], [11, 12, 13]]
    carried.restart(1)
    assert step(3, 20) == [[1, 2, 3], [20, 20, 20]]


@pytest.mark.parametrize(("critics_limit", "expected"), [(None, None), (0.002, (0.001, 0.002))])
def test_the_actor_and_the_critic_can_be_clipped_apart(critics_limit, expected):
    settings = {"batch_size": 30, "n_epochs": 1, "max_grad_norm": 0.001, "critic_max_grad_norm": critics_limit}
    agent, pool = agent_for(BOX, False, **settings)
    collect(agent, pool, 10, learn=True)
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    norms = [
        10 * float(torch.cat([adams(agent, "exp_avg")[name].flatten() for name in group]).norm())
        for group in map(agent.policy.parameter_groups().get, ("actor", "critic"))
    ]
    assert (
        norms == pytest.approx(expected, rel=1e-3) if expected else np.hypot(*norms) == pytest.approx(0.001, rel=1e-3)
    )


def test_weight_decay_is_decoupled():
    plain, decayed = (agent_for(BOX, False, batch_size=30, n_epochs=1, weight_decay=decay) for decay in (0, 10))
    before = flat_weights(plain[0].policy)
    for agent, pool in (plain, decayed):
        collect(agent, pool, 10, learn=True)
    torch.testing.assert_close(flat_weights(decayed[0].policy), flat_weights(plain[0].policy) - 3e-3 * 10 * before)


def test_the_log_has_the_predicted_and_the_target_value_and_the_record_the_parameter_counts(capsys):
    run = train(Constant, "run", gamma=0.0, quiet=False, steps=1024, learning_rate=0.01)
    first, *_, last = table(run)
    assert [float(first[name]) for name in ("predicted_value", "target_value")] == [0, 1]
    assert float(last["predicted_value"]) == pytest.approx(1, abs=0.01)
    counts = {"torso": 2 * 16 + 16, "critic_torso": 48, "actor_head": 16 * 2 + 2, "critic_head": 17}
    assert json.loads((run.path / "run.json").read_text())["parameters"] == counts
    assert "147 parameters" in capsys.readouterr().out


@pytest.mark.parametrize(("encoder", "side", "features"), [("conv32", 32, 1024), ("conv64", 64, 2048)])
def test_the_stepwise_encoders_have_their_references_shapes(encoder, side, features):
    camera = spaces.Box(0, 255, (side, side, 3), np.uint8)
    learner = reverie.online("ppo", camera, spaces.Discrete(2), preset="stepwise", image_encoder=encoder, n_steps=2)
    linear, *others = learner._agent.policy.torso.encoder.images["image0"].projection
    assert (linear.weight.shape, list(map(type, others))) == ((128, features), [torch.nn.LayerNorm, torch.nn.GELU])
    assert [bool(learner.feed(camera.sample(), 0, 1.0, camera.sample(), True)) for _ in range(2)] == [False, True]


def test_a_feature_that_is_constant_in_the_demonstrations_is_not_blown_up():
    demos = [{"observations": np.array([[0.5, step] for step in range(9)], np.float32), "actions": np.zeros(8, int)}]
    box = spaces.Box(-10, 10, (2,))
    agent = reverie.online("ppo", box, spaces.Discrete(2), preset="robot", demos=demos, gail=True, bc_epochs=1)._agent
    normalisers = (agent.policy.normalizer, agent.reward_pipeline.models["gail"].discriminator.normalizer)
    assert [float(each.scale[0]) for each in normalisers] == pytest.approx([10, 10])
