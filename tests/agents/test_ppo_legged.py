"""Keys that only the critic sees, a learning rate that follows the KL, and means held within their bounds."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, cli, drop_checkpoints_after, plain, table, train
from real_habits import Privileged
from torch.distributions import Categorical, Normal, kl_divergence
from toy_envs import Aim, Toy

import reverie
from reverie.agents.ppo.step_sizes import adapted_rate
from reverie.core.actions import ActionLayout
from reverie.core.generators import seeded_globals
from reverie.nn.distributions import ActionHead


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"frame_stack": 2}, {"recurrent": "gru", "recurrent_size": 8}])
def test_the_critics_keys_change_its_value_but_no_action_and_a_policy_does_without_them(settings):
    run = train(
        Privileged, "run", critic_keys=["critic"], steps=640, learning_rate=1e-2, lr_schedule="constant", **settings
    )
    policy, seen = reverie.load(run), Privileged().reset(seed=0)[0]
    rich, poor = (
        policy.inspect(seen | {"critic": {"pay": [pay], "map": seen["critic"]["map"] // (2 + pay)}}) for pay in (1, -1)
    )
    assert (rich.value, poor.value) == pytest.approx((1, -1), abs=0.3)
    assert np.array_equal(rich.hidden, poor.hidden)
    assert policy({"policy": seen["policy"]}) == rich.probabilities.argmax()
    assert policy.batch({"policy": np.zeros((3, 2))}).shape == (3,)
    runtime = pytest.importorskip("onnxruntime")
    inputs = runtime.InferenceSession(reverie.export(run, out="model.onnx", quiet=True)).get_inputs()
    assert [each.name for each in inputs if "critic" in each.name or "observation" in each.name] == [
        "observation.policy"
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--critic-keys critc", "no such key. Did you mean 'critic'"),
        ("--critic-keys critic policy", "names the whole observation"),
        ("--critic-keys critic.pay --shared-network", "exclude each other"),
        ("--n-minibatches 2 --batch-size 7", "batch_size needs n_minibatches to be off"),
    ],
)
def test_settings_that_clash_are_refused(words, message, capsys):
    status, _, errors = cli(capsys, "train", "ppo", "real_habits:Privileged", *words.split())
    assert (status, message in errors) == (2, True)


def test_a_key_that_is_named_for_a_critic_gets_a_hint(capsys):
    assert "--critic-keys critic" in cli(capsys, "check", "real_habits:Privileged", "--steps", 5)[1]
    printed = cli(capsys, "check", "real_habits:Privileged", "--steps", 5, "--critic-keys", "critic")[1]
    assert (printed.count("for the critic alone"), "Warning" in printed) == (2, False)


def test_the_exact_kl_is_pytorchs():
    with seeded_globals(0):
        head = ActionHead(
            3, ActionLayout(plain(Aim.action_space)), squash=False, state_dependent_std=True, log_std_init=0.0
        )
        old, new = head(torch.randn(4, 3)), head(torch.randn(4, 3))
    choices = kl_divergence(*(Categorical(logits=each.log_probs[:, 0]) for each in (old, new)))
    values = kl_divergence(*(Normal(each.mean, each.log_std.exp()) for each in (old, new))).sum(1)
    torch.testing.assert_close(new.kl_from(old.parameters()), choices + values)


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-3, 0.021, 2e-3),
        (2e-3, 0.004, 3e-3),
        (1e-3, 0.01, 1e-3),
        (1e-3, 0, 1e-3),
        (1.2e-5, 1, 1e-5),
        (9e-3, 1e-4, 1e-2),
    ],
)
def test_the_rate_moves_by_half_within_its_bounds(rate, kl, expected):
    assert adapted_rate(torch.tensor(rate), torch.tensor(kl), 0.01).item() == pytest.approx(expected)


def test_an_updates_first_minibatch_leaves_the_rate_alone_and_the_others_move_it():
    settings = {
        "lr_schedule": "adaptive",
        "learning_rate": 1e-4,
        "desired_kl": 10,
        "steps": 64,
        "n_minibatches": 2,
        "batch_size": 128,
    }
    rates = [float(row["learning_rate"]) for row in table(train(Aim, "run", **settings))]
    assert rates == pytest.approx([1e-4 * 1.5**3, 1e-4 * 1.5**6])


@pytest.mark.slow
def test_the_rate_holds_the_kl_near_its_aim_and_survives_a_resume():
    settings = {
        "lr_schedule": "adaptive",
        "learning_rate": 1e-2,
        "desired_kl": 1e-4,
        "steps": 640,
        "checkpoint_every": 300,
    }
    whole, broken = (train(Aim, out, **settings) for out in ("whole", "broken"))
    assert 2e-5 < np.median([float(row["kl"]) for row in table(whole)]) < 4e-4
    drop_checkpoints_after(broken, 300)
    assert_same_run(whole, reverie.resume(broken, quiet=True))


@pytest.mark.slow
def test_the_bounds_term_holds_a_mean_near_the_action_that_it_would_run_past():
    class Greedy(Toy):
        action_space = spaces.Box(np.float32([-3, -np.inf]), np.float32([3, np.inf]))

        def outcome(self, action):
            return float(action.sum()), True, False

    def means(coef):
        run = train(Greedy, str(coef), bounds_coef=coef, learning_rate=3e-2, lr_schedule="constant", steps=1280)
        return reverie.load(run)._module.distribution({"vector": torch.zeros(1, 2)}).mean[0].tolist()

    (free, _), (held, unbounded) = means(0), means(1)
    assert 0.5 < held < 1.2 < min(free, unbounded)
