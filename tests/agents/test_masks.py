import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, TAXI, assert_same_run, cli, drop_checkpoints_after, make_agent, plain, table
from real_habits import Scheduler
from toy_envs import Sampled, Toy

import reverie
from reverie.core.actions import ActionLayout
from reverie.core.masks import BadMask, MaskLayout
from reverie.extend import PPO, Batch, Rainbow
from reverie.nn.distributions import ActionHead

SCHEDULER = "real_habits:Scheduler"


def train(agent, env=SCHEDULER, out="run", **settings):
    usual = {"steps": 200, "num_envs": 2, "eval_every": 0, "quiet": True, "action_mask": True, "compiled": False}
    small = SMALL[agent if isinstance(agent, str) else agent.__mro__[1].__name__.lower()]
    return reverie.train(agent, env, out=out, **usual | small | settings)


def play(env, act, episodes=5):
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        while not any((result := env.step(act(observation, env.mask)))[2:4]):
            observation = result[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "convention", "settings"),
    [
        ("ppo", "info", {"recurrent": "gru", "batch_size": 16, "frame_stack": 2}),
        ("rainbow", "observation", {"frame_stack": 2, "rnd": True}),
        ("storm", "method", {"workers": 1}),
    ],
)
def test_an_environment_that_raises_survives_training_resume_evaluation_and_export(agent, convention, settings):
    env_args = {"convention": convention, "choices": [3, 4]}
    settings |= {
        "env_args": env_args,
        "compiled": agent == "ppo",
        "eval_every": 100,
        "checkpoint_every": 100,
        "sample": True,
    }
    whole = train(agent, out="whole", **settings)
    broken = shutil.copytree(whole, "broken")
    drop_checkpoints_after(broken, 100)
    assert_same_run(whole, reverie.resume(broken, quiet=True))
    env, policy = Scheduler(**env_args), reverie.load(whole.path / "policy.safetensors")
    is_given = convention != "observation"
    play(env, lambda seen, mask: policy(seen, greedy=False, action_mask=mask if is_given else None))

    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(reverie.export(whole, out="model.onnx", quiet=True))
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    memory = {each.name: np.zeros((1, *each.shape[1:]), types[each.type]) for each in session.get_inputs()[2:]}

    def exported(seen, mask):
        given = (
            {"observation": seen, "action_mask": mask > 0} if is_given else {f"observation.{k}": seen[k] for k in seen}
        )
        return session.run(["action"], {name: array[None] for name, array in given.items()} | memory)[0][0]

    play(env, exported)


@pytest.mark.parametrize("exploration", ["epsilon", "softmax", "mirl"])
def test_every_way_to_explore_keeps_to_the_mask(exploration):
    run = train("rainbow", exploration=exploration, noisy=False, exploration_final_eps=0.5, train_freq=8)
    assert len(reverie.evaluate(run, sample=True).returns) == 10


def test_without_the_flag_there_is_a_hint_and_the_environment_raises(capsys):
    status, _, errors = cli(capsys, "train", "ppo", SCHEDULER, "--no-compiled")
    assert (status, "--action-mask" in errors, "is not ready" in errors) == (1, True, True)
    assert cli(capsys, "check", SCHEDULER)[0] == 1
    status, printed, _ = cli(capsys, "check", SCHEDULER, "--action-mask")
    assert (status, "masked by info['action_mask']" in printed, "will be exact" in printed) == (0, True, True)


class Unrestricted(Toy):
    def action_masks(self):
        return [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
def test_a_mask_that_allows_everything_gives_the_unmasked_run(agent):
    settings = {"learning_starts": 0} if agent == "rainbow" else {}
    masked, free = (train(agent, Unrestricted, str(flag), action_mask=flag, **settings) for flag in (True, False))
    assert table(masked) == table(free)


def test_a_forbidden_logit_gets_no_gradient_and_a_forced_choice_has_no_entropy():
    head = ActionHead(
        2, ActionLayout(plain(spaces.MultiDiscrete([3, 2]))), squash=False, state_dependent_std=False, log_std_init=0.0
    )
    distribution = head(torch.ones(1, 2), torch.tensor([[1, 1, 0, 0, 1]]).bool())
    kept = head.linear(torch.ones(2))[:2].log_softmax(0)
    log_prob = distribution.log_prob(torch.tensor([[1.0, 1.0]]))
    torch.testing.assert_close(log_prob[0], kept[1])
    torch.testing.assert_close(distribution.entropy()[0], -(kept.exp() * kept).sum())
    (log_prob + distribution.entropy()).sum().backward()
    assert (head.linear.bias.grad != 0).tolist() == [True, True, False, False, False]
    # A sum that rounds below 1 leaves room for a draw beyond the last allowed option.
    assert distribution.sample(torch.tensor([[1.01, 0.0]]))[0, 0] < 2
    assert distribution.sample(torch.tensor([[0.0, 0.0]])).tolist() == [[0, 1]]


def test_ppos_ratios_start_at_one_with_masks():
    gaps = []

    class Watching(PPO):
        def loss(self, batch):
            gaps.append(float((batch.log_prob.detach() - batch.old_log_prob).abs().max()))
            return super().loss(batch)

    train(Watching, n_epochs=1, batch_size=32)
    assert len(gaps) == 6
    assert max(gaps) < 1e-6


@pytest.mark.parametrize("exploration", ["noisy", "mirl"])
def test_a_forbidden_q_value_changes_no_target(exploration):
    def followed(prior, q_values, allowed):
        config = Rainbow.config_class(exploration=exploration, softmax_prior=prior if exploration == "mirl" else ())
        agent, _ = make_agent(Rainbow, config, lambda: Sampled(Toy.observation_space, spaces.Discrete(len(prior))))
        return agent.exploration.followed(torch.tensor([q_values]), allowed, Batch({"beta": np.float64(2)}, "cpu"))

    policy, cost = followed((0.2, 0.5, 0.3), [1.0, 1e6, 2.0], torch.tensor([[True, False, True]]))
    expected, expected_cost = followed((0.4, 0.6), [1.0, 2.0], None)
    torch.testing.assert_close((policy[:, ::2], policy[:, 1].sum(), cost), (expected, torch.tensor(0.0), expected_cost))


def test_rainbows_targets_follow_the_mask_of_the_state_that_they_reach():
    checked = []

    class Shown(Scheduler):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 1, (5,))

        def observe(self):
            super().observe()
            return self.mask.astype(np.float32)

    class Watching(Rainbow):
        def loss(self, batch):
            shown = batch.next_observation["vector"][:, -5:]
            checked.extend((batch.next_policy * shown).sum(1)[batch.discounts > 0].tolist())
            return super().loss(batch)

    train(Watching, Shown, normalize_observations=False, n_steps=3, frame_stack=2)
    assert len(checked) > 200
    assert set(checked) == {1.0}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ([1, 0, 1], "has 3 entries, but must have 5"),
        ([1, 2, 0, 1, 0], "holds 2"),
        ((np.int8([1, 0, 1]), np.int8([0, 0])), "allows nothing"),
        ("all", "not an array of flags"),
        ({"b": [1, 0, 1], "a": [0, 1]}, "keys .* which the action lacks"),
        (None, "is missing"),
    ],
)
def test_a_bad_mask_is_named(given, problem):
    with pytest.raises(BadMask, match=problem):
        MaskLayout(ActionLayout(plain(spaces.MultiDiscrete([3, 2])))).read(given)


def test_a_mask_may_be_flat_or_nested_like_the_action():
    parts = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2), c=spaces.Box(0, 1))
    layout = MaskLayout(ActionLayout(plain(parts)))
    forms = [
        [1, 0, 1, 0, 1],
        ([True, False, True], [0, 1]),
        {"b": np.int8([0, 1]), "a": torch.tensor([1.0, 0, 1]), "c": None},
    ]
    assert [layout.read(form).tolist() for form in forms] == [[True, False, True, False, True]] * 3


def test_an_empty_mask_in_mid_episode_is_a_fault():
    class Stuck(Toy):
        def action_masks(self):
            return [self.t != 3, False]

    with pytest.raises(reverie.RunError, match=r"environment 0 failed on step 3.*allows nothing"):
        train("ppo", Stuck)


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [("ppo", "CartPole-v1", "offers none"), ("ppo", "Pendulum-v1", "needs discrete actions")],
)
def test_a_mask_that_cannot_be_had_is_refused_before_anything_is_written(agent, env, message):
    with pytest.raises(reverie.InputError, match=message):
        train(agent, env)
    assert not Path("run").exists()


def test_a_loaded_policy_needs_a_mask_exactly_if_it_was_trained_with_one():
    masked, free = (
        reverie.load(train("ppo", Unrestricted, str(flag), action_mask=flag, steps=32)) for flag in (True, False)
    )
    seen = np.zeros((2, 2))
    with pytest.raises(reverie.InputError, match="needs action_mask"):
        masked(seen[0])
    with pytest.raises(reverie.InputError, match="no use for action_mask"):
        free(seen[0], action_mask=[1, 0])
    assert masked.batch(seen, action_mask=np.eye(2)).tolist() == [0, 1]
    assert masked.inspect(seen[0], action_mask=[0, 1]).probabilities.tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow", "storm"])
def test_a_learner_keeps_to_masks_and_matches_train(agent):
    env = Scheduler()
    settings = SMALL[agent] | {"action_mask": True, "steps": 80, "compiled": False, "preset": "vector"}
    learner = reverie.online(agent, env.observation_space, env.action_space, **settings)
    is_over = True
    while learner.steps < 80:
        if is_over:
            observation, _ = env.reset(seed=learner.episode_seed())
        action = learner.act(observation, action_mask=env.mask)
        with pytest.raises(reverie.InputError, match="forbids"):
            learner.observe(0, observation, action=1 + env.mask.argmin())
        observation, reward, terminated, truncated, _ = env.step(action)
        learner.observe(reward, observation, terminated, truncated, action_mask=env.mask)
        is_over = terminated or truncated
    learner = reverie.Learner.load(learner.save("learner"))
    trained = reverie.load(train(agent, num_envs=1, **settings))._module.state_dict()
    torch.testing.assert_close(learner._agent.policy.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("convention", ["info", "observation"])
def test_demonstrations_carry_their_masks_and_may_not_break_them(convention, capsys):
    h5py = pytest.importorskip("h5py")
    env = {"env": SCHEDULER, "env_args": {"convention": convention}}
    reverie.record(
        lambda _, action_mask: 5 - action_mask[::-1].argmax(), **env, action_mask=True, out="demos", quiet=True
    )
    clone = train("ppo", **env, demos="demos", steps=0, bc_epochs=30, bc_learning_rate=0.05)
    assert float(table(clone, "cloning.csv")[-1]["error_0"]) == 0  # the observations alone say nothing
    reverie.record(clone, out="again", episodes=2, quiet=True)
    with pytest.raises(reverie.InputError, match="trained without masks"):
        reverie.record(reverie.train("ppo", TAXI, steps=8, eval_every=0, quiet=True), action_mask=True, out="never")
    assert train("rainbow", **env, out="replayed", demos="again", steps=60).finished
    assert "no action masks" not in capsys.readouterr().err
    with h5py.File("again/data/main_data.hdf5", "r+") as file:
        masks = file["episode_1"]["infos" if convention == "info" else "observations"]["action_mask"]
        file["episode_1/actions"][2] = 1 + masks[2].argmin()
    with pytest.raises(reverie.InputError, match="episode_1: at step 2, the action is one that its mask forbids"):
        train("rainbow", **env, out="refused", demos="again")
