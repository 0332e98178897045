"""Learning from data alone, and going on from it."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import CONTINUOUS, SMALL, cli, drop_checkpoints_after, flat_weights, layout_of, plain, table, weights
from toy_envs import Toy

import reverie
from reverie.agents.sac.config import SACConfig
from reverie.agents.sac.iql import IQLBatch, iql_terms
from reverie.agents.sac.networks import SACPolicy
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.extend import SAC, Batch
from reverie.inference.evaluation import Evaluation
from reverie.training.held_out import _hold_out as hold_out
from reverie.training.play_off import is_clearly_better

every_agent = pytest.mark.parametrize("agent", ["ppo", *CONTINUOUS])
SIZES = {
    "ppo": {"hidden_sizes": (32,), "bc_learning_rate": 0.01},
    "cqn": {"hidden_sizes": (32,), "feature_size": 16, "n_atoms": 11, "batch_size": 16, "demo_batch_size": 16},
    "sac": {"hidden_sizes": (32,), "actor_sizes": (32,), "n_atoms": 21, "batch_size": 32, "learning_rate": 0.01},
    # These toys' states are drawn afresh at each step, so no plan could hold.
    "flow": {"chunk": 1, "width": 32, "depth": 2, "hidden_sizes": (8,), "batch_size": 32, "learning_rate": 0.01},
}


def episodes(count=10, steps=10):
    """In degrees: 30 if the state is positive, and else 10."""
    generator = np.random.default_rng(0)
    states = generator.choice([-1.0, 1.0], (count, steps + 1, 1))
    return [{"observation.state": each, "action": 20 + 10 * each[:-1], "reward": np.ones(steps)} for each in states]


class Joint(Toy):
    """Takes -90 to 90 degrees, and pays for being near the demonstrated ones."""

    observation_space = spaces.Dict({"state": spaces.Box(-1, 1, (1,))})
    action_space = spaces.Box(-90, 90, (1,))

    def observe(self):
        self.state = self.np_random.choice([-1, 1], 1).astype(np.float32)
        return {"state": self.state}

    def outcome(self, action):
        return float(abs(action[0] - 20 - 10 * self.state[0]) < 3), False, self.t == 10


def offline(agent, demos=None, **settings):
    return reverie.offline(agent, demos or episodes(), quiet=True, **SIZES[agent] | {"updates": 400} | settings)


@pytest.mark.slow
@every_agent
def test_the_policy_takes_the_datas_keys_answers_in_its_units_and_carries_over_to_an_environment(agent):
    run = offline(agent)
    policy = reverie.load(run)
    assert [policy({"observation.state": [state]})[0] for state in (-1, 1)] == pytest.approx([10, 30], abs=1)
    rows = table(run, "cloning.csv")
    assert float(rows[-1]["held_out_loss"]) < 0.02
    assert reverie.evaluate(run, env=Joint, episodes=2).mean_return == 10
    first_steps = reverie.train(agent, Joint, init_from=run, steps=20, num_envs=1, eval_every=0, quiet=True)
    assert first_steps.episode_return >= 7
    assert reverie.load(first_steps)({"state": [1]})[0] == pytest.approx(30, abs=1)


@pytest.mark.slow
@every_agent
def test_a_run_resumes_exactly_without_its_data(agent):
    epochs = {"updates": None, "bc_epochs": 3} if agent == "ppo" else {"updates": 250}
    offline(agent, out="whole", checkpoint_every=2, **epochs)
    shutil.copytree("whole", "cut")
    drop_checkpoints_after("cut", 2)
    assert reverie.resume("cut", quiet=True).finished
    assert (weights("cut"), table("cut", "cloning.csv")) == (weights("whole"), table("whole", "cloning.csv"))


def test_a_time_limit_stops_it_and_steps_cannot_be_added():
    run = offline("sac", time_limit=0.001)
    assert (run.finished, len(table(run, "cloning.csv"))) == (False, 1)
    with pytest.raises(reverie.InputError, match=r"cannot change .steps. of an offline run"):
        reverie.resume(run, steps=10)
    with pytest.raises(reverie.InputError, match="Name one with --env"):
        reverie.evaluate(run)
    assert len(table(reverie.resume(run, time_limit=None, quiet=True), "cloning.csv")) == 4


@pytest.mark.slow
def test_iql_prefers_the_better_actions_where_cloning_takes_their_mean():
    actions = np.random.default_rng(0).choice([-1.0, 1.0], (200, 1, 1))
    demos = [{"obs": np.zeros((2, 1)), "actions": each, "rewards": each[0] > 0, "terminated": [1]} for each in actions]
    assert reverie.load(offline("sac", demos))([0])[0] > 0.8
    assert abs(reverie.load(offline("sac", demos, advantage_weight=0))([0])[0]) < 0.3


def test_iqls_terms_by_hand():
    box = spaces.Box(-1, 1, (1,))
    config = SACConfig(distributional=False, expectile=0.8, advantage_weight=np.log(2))
    batch = IQLBatch(
        rows=Batch({}, torch.device("cpu")),
        observation={},
        action=torch.tensor([[1.0], [0]]),
        q_target=torch.tensor([1.0, 1]),
        delayed_q_value=torch.tensor([2.0, 0]),
        value=torch.tensor([1.0, 2]),
        outputs=[torch.tensor([[0.0], [1]]), torch.tensor([[3.0], [1]])],
        greedy_action=torch.tensor([[0.0], [0.5]]),
        log_std=torch.tensor([[-2.5], [-0.5]]),
    )
    terms = iql_terms(batch, SACPolicy(config, layout_of(box), ActionLayout(plain(box))))
    expected = {"value": (0.8 + 0.2 * 4) / 2, "td": (0.5 + 2) / 2, "policy": (2 + 0.25 * 0.25) / 2.25, "spread": 2}
    assert {name: float(term) for name, term in terms.items()} == pytest.approx(expected)


def test_held_out_steps_are_not_learned_from_and_every_ending_is():
    numbers = np.arange(33.0).reshape(3, 11, 1)
    demos = [Demonstration({"vector": each}, each[:-1], np.ones(10), True) for each in numbers]
    kept, held = hold_out(demos, 0.5, 1, np.random.default_rng(0))
    learned = np.concatenate([episode.actions for episode in kept])[:, 0]
    assert sorted([*learned, *held.take(held.rows)[1][:, 0]]) == numbers[:, :-1].flatten().tolist()
    assert (len(learned), [episode.terminated for episode in kept]) == (15, [True, True])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "settings", "observation", "action_shape"),
    [
        ({"observations": np.zeros((5, 3)), "actions": [0, 2, 1, 0]}, {}, np.zeros(3), ()),
        ({"obs": {"a": np.zeros((4, 2)), "note": list("abcd")}, "action": np.eye(4)}, {}, {"a": [0, 0]}, (4,)),
        ({"obs": np.zeros((4, 200, 300, 3), np.uint8), "action": np.ones(4)}, {}, np.zeros((84, 84, 3)), ()),
        ({"obs": np.ones((4, 3, 40, 40)), "action": np.ones((4, 1))}, {"image_size": 24}, np.ones((3, 24, 24)), (1,)),
        (
            {"q": np.zeros((4, 2)), "v": np.zeros(4), "u": np.eye(4), "observation.other": np.zeros(4)},
            {"demo_keys": {"arm": "q,v", "action": "u"}},
            {"arm": np.zeros(3)},
            (4,),
        ),
    ],
    ids=["choices", "nested", "large", "resized", "mapped"],
)
def test_the_spaces_come_from_the_data(columns, settings, observation, action_shape):
    pytest.importorskip("PIL")
    assert np.shape(reverie.load(offline("ppo", [columns], updates=1, **settings))(observation)) == action_shape


def test_a_minari_dataset_keeps_its_own_spaces():
    pytest.importorskip("minari")
    reverie.record(lambda observation: [10.0], env=Joint, out="demos", episodes=2, quiet=True)
    assert reverie.load(offline("ppo", "demos", updates=1))._module.action_layout.space.high == 90


@pytest.mark.slow
def test_a_subclass_is_told_when_its_loss_is_not_the_offline_one(capsys):
    class Own(SAC):
        def loss(self, batch):
            return super().loss(batch)

    class Both(Own):
        def offline_loss(self, batch):
            return super().offline_loss(batch) | {"mine": batch.value.mean()}

    reverie.offline(Own, episodes(), updates=1, quiet=True)
    assert "Override offline_loss too" in capsys.readouterr().err
    assert "loss_mine" in table(reverie.offline(Both, episodes(), updates=1, quiet=True), "cloning.csv")[0]
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_sac_learns_from_demonstrations_before_its_first_move():
    demos = [{"observations": {"state": each.pop("observation.state")}} | each for each in episodes()]
    run = reverie.train("sac", Joint, demos=demos, steps=10, eval_every=0, quiet=True, **SIZES["sac"])
    assert float(table(run, "cloning.csv")[-1]["action_error"]) < 1e-3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("storm --demos a.npz", "cannot learn offline"),
        ("sac", "--demos PATH"),
        ("sac --demos a.npz", "--demo-rewards final"),
        ("ppo --demos a.npz --gail", "which an offline run does not take"),
        ("ppo --demos a.npz --demo-key arm=nothing", "the columns are obs, actions"),
        ("ppo --demos a.npz --demos b.npz", "earlier ones have (1,)"),
        ("ppo --demos c.npz", "--demo-key action=COLUMN"),
        ("ppo --demos a.npz --updates 0", "updates must be at least 1"),
    ],
)
def test_bad_input_names_its_fix_and_leaves_nothing(words, message, capsys, tmp_path):
    np.savez("a.npz", obs=np.zeros((4, 1)), actions=np.ones((4, 1)))
    np.savez("b.npz", obs=np.zeros((4, 1)), actions=np.ones((4, 2)))
    np.savez("c.npz", obs=np.zeros((4, 1)))
    status, _, errors = cli(capsys, "offline", *words.split())
    assert (status, message in errors, (tmp_path / "runs").exists()) == (2, True, False), errors


@pytest.mark.slow
@pytest.mark.parametrize("agent", CONTINUOUS)
def test_a_run_that_starts_from_a_policy_never_acts_at_random_and_keeps_its_values(agent):
    first = reverie.train(agent, Joint, steps=100, eval_every=0, num_envs=1, quiet=True, **SMALL[agent])
    settings = {"learning_starts": 20, "learning_rate": 1e-9, "num_envs": 1, "eval_every": 0, "quiet": True}
    settings["wrappers"] = [
        lambda env: TransformReward(env, lambda reward: reward / 10)
    ]  # a new scale would be smaller
    settings |= {"critic_learning_rate": 1e-9} if agent == "flow" else {}
    second = reverie.train(agent, Joint, init_from=first, steps=40, normalize_observations=True, **settings)
    before, after = (reverie.load(run).inspect({"state": [1]}) for run in (first, second))
    assert after.support == pytest.approx(before.support)
    assert after.value == pytest.approx(before.value, rel=0.2)


@pytest.mark.slow
@every_agent
def test_callbacks_see_each_epoch_and_each_evaluation_and_can_stop_the_run(agent):
    rows, scores = [], []

    def watch(row, curriculum):
        rows.append(float(flat_weights(curriculum.policy.module).sum()))

    run = offline(agent, updates=200, eval_env=Joint, eval_episodes=1, on_metrics=watch, on_evaluation=scores.append)
    assert len(rows) == len(table(run, "cloning.csv"))
    assert rows[0] != rows[-1] == float(flat_weights(reverie.load(run).module).sum())
    assert len(scores) == len(table(run, "evaluations.csv")) > 1
    assert reverie.load(run, best=True)
    assert len(table(offline(agent, compiled=False, on_metrics=lambda row: True), "cloning.csv")) == 1


@pytest.mark.slow
@every_agent
def test_a_resume_adds_updates_and_an_environment_to_be_evaluated_on(agent):
    run = offline(agent, updates=20)
    rows, before = table(run, "cloning.csv"), weights(run)
    assert reverie.resume(run, updates=400, eval_env="test_offline:Joint", quiet=True).finished
    assert table(run, "cloning.csv")[: len(rows)] == rows
    assert weights(run) != before
    assert float(table(run, "evaluations.csv")[-1]["mean_return"]) > 8


def test_the_last_policy_of_an_extended_run_is_evaluated():
    run = offline("sac", updates=150, eval_env="test_offline:Joint", eval_episodes=1, compiled=False)
    reverie.resume(run, updates=300, quiet=True)
    assert table(run, "evaluations.csv")[-1]["epoch"] == table(run, "cloning.csv")[-1]["epoch"] == "4"


def test_a_callback_cannot_set_what_an_offline_run_does_not_use():
    with pytest.raises(reverie.ReverieError, match="ent_coef needs steps in an environment"):
        offline("ppo", compiled=False, on_metrics=lambda row, curriculum: curriculum.set(ent_coef=0.5))


class Hovering(Joint):
    """It pays for missing the demonstrated angles, but reports success for meeting them."""

    def step(self, action):
        is_near = bool(abs(action[0] - 20 - 10 * self.state[0]) < 3)
        observation, *_ = super().step(action)
        return observation, float(not is_near), True, False, {"success": is_near}


@pytest.mark.slow
@pytest.mark.parametrize("env", [Joint, Hovering])
def test_a_run_ends_with_an_earlier_policy_that_clearly_plays_better(env):
    class Spoiled(SAC):
        def learn_offline(self):
            super().learn_offline()
            if self.updates == 499:
                self.policy.actor.head.weight.data.zero_()

    run = reverie.offline(Spoiled, episodes(), updates=500, eval_env=env, eval_episodes=4, quiet=True, **SIZES["sac"])
    column = "mean_return" if env is Joint else "success_rate"
    scores = [float(row[column]) for row in table(run, "evaluations.csv")]
    assert scores[-1] < max(scores) == (10 if env is Joint else 1)
    chosen = weights(run)
    assert torch.equal(*(flat_weights(reverie.load(run, best=flag).module) for flag in (False, True)))
    assert reverie.evaluate(run, env=Joint, episodes=2).mean_return == 10
    assert weights(reverie.resume(run, quiet=True)) == chosen


def test_an_earlier_policy_must_lead_by_more_than_luck_and_success_counts_before_return():
    def played(returns, success=None):
        return Evaluation(returns, [1] * len(returns), success)

    assert is_clearly_better(played([2.0, 3, 4, 5]), played([1.0, 2, 3, 4]))
    assert not is_clearly_better(played([9.0, 0, 9, 0]), played([0.0, 8, 0, 8]))
    assert is_clearly_better(played([0.0] * 25, 0.8), played([9.0] * 25, 0.4))  # 0.4 > 2 √((0.16 + 0.24) / 25)
    assert not is_clearly_better(played([0.0] * 25, 0.6), played([0.0] * 25, 0.4))
    assert is_clearly_better(played([9.0] * 25, 0.6), played([0.0] * 25, 0.4))
    assert is_clearly_better(played([9.0] * 25, 0.04), played([0.0] * 25, 0.0))
    assert not is_clearly_better(played([9.0] * 25, 0.4), played([0.0] * 25, 0.44))


def test_a_run_is_evaluated_at_most_ten_times_and_a_report_names_it_as_left_out(capsys):
    settings = {"updates": None, "bc_epochs": 11, "eval_env": Joint, "eval_episodes": 1, "compiled": False}
    run = offline("ppo", out="cloned", **settings)
    assert [row["epoch"] for row in table(run, "evaluations.csv")] == ["2", "4", "6", "8", "10", "11"]
    assert "cloned learned only from data" in cli(capsys, "report", "cloned")[2]


def test_the_line_about_pretraining_shows_each_named_loss(capsys):
    settings = {"steps": 1, "pretrain_updates": 1, "num_envs": 1, "eval_every": 0, "compiled": False}
    reverie.train("flow", Joint, demos=episodes(2), **settings, **SIZES["flow"])
    assert "loss_flow" in capsys.readouterr().out.partition("Before the first step, epoch 1: ")[2].splitlines()[0]


def test_choices_in_the_data_are_sent_to_an_agent_that_can_clone_them():
    with pytest.raises(reverie.InputError, match=r"but these have choices .* Use ppo"):
        offline("flow", [{"observations": np.zeros((3, 1)), "actions": [0, 1]}])
