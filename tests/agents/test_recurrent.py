import functools

import numpy as np
import pytest
import torch
from helpers import assert_same_run, cli, collect, drop_checkpoints_after, make_agent, table, train
from real_habits import Cue
from toy_envs import Match, Toy

import reverie
from reverie.agents.ppo.config import PPOConfig
from reverie.core.generators import seeded_globals
from reverie.extend import PPO
from reverie.nn.recurrent import CELLS

both_cells = pytest.mark.parametrize("cell", CELLS)


@both_cells
def test_a_sequence_equals_pytorchs_own_cell_a_step_at_a_time_and_forgets_at_episode_starts(cell):
    with seeded_globals(0):
        ours, theirs = CELLS[cell](3, 4, 8), {"gru": torch.nn.GRUCell, "lstm": torch.nn.LSTMCell}[cell](3, 4)
        features, state = torch.randn(5, 2, 3, requires_grad=True), torch.randn(2, ours.state_size)
    weights = {
        "weight_ih": ours.from_input.weight,
        "weight_hh": ours.from_hidden.weight,
        "bias_ih": ours.from_input.bias,
    }
    theirs.load_state_dict(weights | {"bias_hh": 0 * ours.from_input.bias})
    has_begun = torch.tensor([[1, 0], [1, 1], [0, 1], [1, 1], [1, 1]]).bool()
    outputs, last = ours(features.flatten(0, 1), state, has_begun.flatten())
    for t in range(5):
        state = state * has_begun[t, :, None]
        expected = theirs(features[t], state) if cell == "gru" else torch.cat(theirs(features[t], state.chunk(2, 1)), 1)
        state = ours.advance(features[t], state)
        torch.testing.assert_close((state, outputs[2 * t : 2 * t + 2]), (expected, expected[:, :4]))
    torch.testing.assert_close(last, state)
    (slopes,) = torch.autograd.grad(outputs[8].sum(), features)
    assert slopes.abs().sum(2).bool().T.tolist() == [[False, False, True, True, True], [False] * 5]


def test_minibatches_hold_every_row_once_as_runs_of_consecutive_steps():
    agent, pool = make_agent(PPO, PPOConfig(recurrent="gru", n_steps=12, batch_size=8), Toy, compiled=False)
    collect(agent, pool, 12)
    minibatches = [rows for each in agent.minibatches_of(agent.rollout.take()) for rows in each.columns["rows"]]
    assert ([*map(len, minibatches)], sorted(np.concatenate(minibatches))) == ([8, 8, 8, 8, 4], list(range(36)))
    for minibatch in minibatches:
        assert (np.diff(minibatch.reshape(4, -1), axis=0) == 3).all()


@both_cells
@pytest.mark.parametrize("settings", [{}, {"shared_network": True, "frame_stack": 2, "crop_size": 6}])
def test_before_the_first_step_sequences_give_what_acting_gave(cell, settings):
    class Blinking(Match):
        def outcome(self, action):
            return 1.0, self.np_random.random() < 0.1, self.t == 5

    gaps = []

    class Watching(PPO):
        def loss(self, batch):
            gaps.append(batch.log_prob - batch.old_log_prob)
            if not settings:  # a random crop changes the value
                gaps.append(batch.value * self.policy.value_scale.unit - batch.old_value * self.policy.value_scale.unit)
            return super().loss(batch)

    env = functools.partial(Blinking, image=(8, 8, 1)) if settings else Blinking
    config = PPOConfig(
        recurrent=cell,
        recurrent_size=8,
        n_steps=16,
        batch_size=48,
        sequence_length=4,
        n_epochs=1,
        normalize_values=False,
        **settings,
    )
    agent, pool = make_agent(Watching, config, env, compiled=False)
    with torch.no_grad():
        agent.policy.actor_head.linear.weight.mul_(100)
    collect(agent, pool, 48, learn=True)
    assert len(gaps) >= 3
    assert torch.cat(gaps).abs().max() < 1e-5


def test_a_time_out_is_valued_with_the_state_before_it_is_cleared_and_that_step_is_not_kept():
    config = PPOConfig(recurrent="lstm", n_steps=24, batch_size=24)
    agent, pool = make_agent(PPO, config, Toy, num_envs=1, compiled=False)
    finals = []
    for _ in range(24):
        step = pool.step(agent.act(pool.observations))
        agent.observe(step)
        finals.append(step.next_observation["vector"][0].copy())
        pool.reset_finished()
    seen = agent.rollout.observations["vector"][:, 0]

    def last_value(observations):
        inputs = {"vector": torch.tensor(np.array(observations)), "critic_state": torch.zeros(1, 128)}
        return agent.policy.critic_output(inputs | {"has_begun": torch.ones(len(observations)).bool()})[-1].item()

    assert agent.rollout.truncated[19, 0]
    assert agent.rollout.finals["value"][19, 0] == pytest.approx(last_value([*seen[:20], finals[19]]), abs=1e-5)
    assert agent.rollout.finals["value"][23, 0] == pytest.approx(last_value([*seen[20:], finals[23]]), abs=1e-5)
    agent.act(pool.observations)
    assert agent.latest_step.notes["value"][0] == pytest.approx(agent.rollout.finals["value"][23, 0], abs=1e-5)


@pytest.mark.slow
@both_cells
def test_it_learns_a_cue_on_the_tape_and_the_loaded_policy_remembers_it(cell, capsys):
    settings = {"recurrent_size": 16, "n_steps": 16, "batch_size": 64, "learning_rate": 1e-2, "num_envs": 8}
    run = train(Cue, "run", recurrent=cell, steps=4000, n_epochs=4, sequence_length=8, compiled=True, **settings)
    assert '"backend": "tape"' in (run.path / "run.json").read_text()
    assert not capsys.readouterr().err
    assert reverie.evaluate(run, episodes=20).mean_return == 1
    policy = reverie.load(run)
    episode = np.float32([[[1, 0], [-1, 0]], [[0, 0]] * 2, [[0, 0]] * 2, [[0, 1]] * 2])
    assert [policy.batch(step).tolist() for step in episode][-1] == [1, 0]
    policy.reset([True, False])
    fresh = reverie.load(run)
    policy.batch(episode[0])
    fresh.batch(episode[0])
    states = [each._batch_memory.arrays["state"] for each in (policy, fresh)]
    assert np.equal(*states).all(1).tolist() == [True, False]


@pytest.mark.slow
def test_a_resume_in_mid_episode_is_exact():
    settings = {"recurrent": "lstm", "recurrent_size": 8, "checkpoint_every": 110, "eval_every": 100}
    whole, broken = (train(Toy, out, **settings) for out in ("whole", "broken"))
    drop_checkpoints_after(broken, 110)
    assert_same_run(whole, reverie.resume(broken, quiet=True))


@pytest.mark.slow
def test_a_clone_learns_what_only_memory_tells():
    pytest.importorskip("minari")
    reverie.record("expert", env=Cue, episodes=30, out="demos", quiet=True)
    settings = {"bc_epochs": 15, "bc_learning_rate": 0.03, "bc_batch_size": 24, "demo_start": 0.7}
    run = train(Cue, "run", recurrent="gru", recurrent_size=8, demos="demos", steps=0, **settings)
    assert float(table(run, "cloning.csv")[-1]["error_0"]) == 0
    assert reverie.evaluate(run, episodes=20).mean_return == 1
    assert train(Cue, "on", init_from=run, steps=32).finished


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent": "gru", "sequence_length": 16}, r"must divide n_steps \(16\) and batch_size \(24\)"),
        ({"sequence_length": 8}, "needs recurrent to be on"),
    ],
)
def test_a_sequence_length_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(Toy, "run", **settings)


@pytest.mark.parametrize(
    ("env", "is_hidden"),
    [("cartpole", True), ("pendulum", True), ("CartPole-v1", False), ("Pendulum-v1", False), ("Acrobot-v1", False)],
)
def test_check_notices_hidden_velocities(env, is_hidden, capsys, request):
    name = f"{request.config.rootpath}/benchmarks/tasks.py:{env}" if is_hidden else env
    assert ("--recurrent" in cli(capsys, "check", name)[1]) == is_hidden
