"""A derived value support widens by itself, and what was learned stays."""

import shutil

import pytest
import torch
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, make_agent, suited, table, train
from torch import nn
from toy_envs import Match

import reverie
from reverie.agents.components.support_range import AtomMap, widened
from reverie.agents.registry import AGENTS

both_agents = pytest.mark.parametrize("name", ["rainbow", "cqn"])
CUES = {"vector": torch.tensor([[-1.0, 0], [1, 0]])}
QUICK = {"n_atoms": 51, "hidden_sizes": (32,), "batch_size": 32, "learning_rate": 5e-3, "train_freq": 2}


class Raise(Match):
    """Pays `scale` for a match and half of that for a miss, but only a hundredth in its first 100 steps."""

    steps = 0

    def outcome(self, action):
        self.steps += 1
        reward, *ends = super().outcome(action)
        return (reward + self.scale) / 2 * (1 if self.steps > 100 else 0.01), *ends


def trained(name):
    kind = AGENTS[name]
    config = kind.config_class(**SMALL[name] | QUICK)
    agent, pool = make_agent(kind.agent_class(), config, lambda: Match(**suited(name)[1]), total_steps=900)
    collect(agent, pool, 300, learn=True)
    return agent


def test_only_the_side_that_was_passed_moves():
    assert widened(0, 10, 0, 2) == (0, 18)
    assert widened(0, 10, 2, 0) == (-8, 10)


def test_a_bell_curve_keeps_its_mean_on_the_wider_support():
    old, new = torch.linspace(0, 10, 51), torch.linspace(0, 25, 51)
    logits = -(old - 6.3).square()
    AtomMap(old, new).apply(logits, is_bias=True)
    assert logits.softmax(0) @ new == pytest.approx(6.3, abs=0.01)


@pytest.mark.slow
@both_agents
@torch.no_grad()
def test_widening_keeps_the_values_of_the_network_and_of_its_target(name):
    with torch.enable_grad():
        agent = trained(name)
    before = agent.policy.inspect(CUES)["value"]
    assert before.tolist() == pytest.approx([1, 1], abs=0.1)
    online, target = agent.value_support.critics()
    target.load_state_dict(online.state_dict())
    agent.value_support.widen(agent.value_support.ends()[0], 4)
    # A certain return is the hardest kind to keep. Stretched with the support, it would become 3.6.
    assert agent.policy.inspect(CUES)["value"].tolist() == pytest.approx(before.tolist(), abs=0.2)
    assert agent.policy(CUES).flatten().gt(0).tolist() == [False, True]
    torch.testing.assert_close(target.state_dict(), online.state_dict())


def test_with_a_last_layer_of_the_users_own_widening_keeps_the_policy():
    agent = trained("rainbow")
    stream = agent.policy.network.advantage
    stream.output = nn.ModuleList([stream.output])
    stream.output.forward = stream.output[0].forward
    q_values = lambda: agent.q_values(agent.policy.network(agent.policy.prepare(CUES)))  # noqa: E731
    before = q_values()
    low, high = agent.value_support.ends()
    agent.value_support.widen(low, 2 * high - low)
    torch.testing.assert_close(q_values(), 2 * before - low)


@pytest.mark.slow
@both_agents
@pytest.mark.parametrize("scale", [50.0, -50.0])
def test_rewards_that_outgrow_the_warm_ups_are_learned_at_their_size(name, scale, capsys):
    run = train(Raise, "run", name, steps=1600, compiled=True, env_args={"scale": scale}, **QUICK)
    values = reverie.load(run).inspect(CUES["vector"].numpy()).value
    assert values.tolist() == pytest.approx([max(scale, scale / 2)] * 2, rel=0.2)
    assert "piling up" not in capsys.readouterr().err


@pytest.mark.slow
@both_agents
def test_an_end_that_was_given_stays_and_is_warned_of(name, capsys):
    run = train(Raise, "run", name, steps=400, env_args={"scale": 50.0}, v_max=2, train_freq=8)
    assert float(table(run)[-1]["v_max"]) == 2
    assert "piling up" in capsys.readouterr().err


@pytest.mark.slow
@both_agents
@pytest.mark.parametrize("step", [150, 300])
def test_resume_is_exact_before_and_after_a_widening(name, step):
    run = train(
        Raise, "run", name, steps=400, checkpoint_every=150, log_every=100, train_freq=8, env_args={"scale": 50.0}
    )
    assert float(table(run)[0]["v_max"]) < 1 < 50 < float(table(run)[-1]["v_max"])
    drop_checkpoints_after(shutil.copytree(run, "broken"), step)
    assert_same_run(run, reverie.resume("broken", quiet=True))


class Toll(Match):
    """Every step costs, and none ends the episode."""

    def outcome(self, action):
        return -1.0, False, False


@pytest.mark.parametrize("dueling", [True, False])
def test_where_rewards_are_costs_untried_actions_start_near_a_return_of_zero(dueling):
    kind = AGENTS["rainbow"]
    config = kind.config_class(**SMALL["rainbow"] | QUICK, dueling=dueling)
    agent, pool = make_agent(kind.agent_class(), config, Toll, total_steps=900)
    collect(agent, pool, 20, learn=False)
    agent.start_learning()
    low, high = agent.value_support.ends()
    assert (low + high) / 2 < -40
    with torch.no_grad():
        for critic in agent.value_support.critics():
            assert agent.q_values(critic(CUES)).abs().max() < 2
