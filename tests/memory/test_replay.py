"""ReplayMemory against a memory made of Python lists, and the sum tree against a cumulative sum."""

from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import assert_same_run, drop_checkpoints_after, layout_of, train
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Match

import reverie
from reverie.core.transition import Transition
from reverie.memory import replay as replay_module
from reverie.memory import sum_tree
from reverie.memory.replay import ReplayMemory, replay_bytes
from reverie.storage.checkpoints import CheckpointStore

NUMBER, ATARI = layout_of(spaces.Box(0, np.inf, (1,))), layout_of(spaces.Box(0, 255, (84, 84), np.uint8))


def memory(layout=NUMBER, **options):
    usual = {"action_size": 1, "capacity": 64, "envs": 1, "stack": 1, "n_steps": 1, "gamma": 0.5, "alpha": 0.0}
    return ReplayMemory(layout, **(usual | options))


def add(replay, seen, reached, rewards, endings):
    """Frames are numbered, and each action is its frame's number, negated."""
    before, after = ({"vector": np.array(frames, np.float32)[:, None]} for frames in (seen, reached))
    terminated, truncated = (np.array(endings) == kind for kind in ("terminated", "truncated"))
    step = Transition(before, None, None, after, terminated, truncated, bool((terminated | truncated).any()))
    replay.add(step, -before["vector"], np.array(rewards, float))


def everything_in(replay):
    """With equal priorities, the middle of each equal share finds every row once."""
    if not replay.can_sample:
        return []
    batch = replay.sample(np.full(round(replay.tree[1]), 0.5), 1.0)
    assert (batch.weights == 1).all()
    columns = (
        batch.observations["vector"],
        batch.actions[:, 0],
        batch.returns,
        batch.discounts,
        batch.next_observations["vector"],
    )
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def naive_windows(episodes, ring, stack, n_steps):
    """`episodes` are one environment's, oldest first. Only the frames of its last `ring` rows are still stored."""
    frames = [frame for episode in episodes for frame in episode["frames"]]
    usable = frames[-(ring - stack + 1) :]
    for episode in episodes:
        padded, rewards = episode["frames"][:1] * (stack - 1) + episode["frames"], episode["rewards"]
        for t, frame in enumerate(episode["frames"][:-1]):
            window = rewards[t : t + n_steps]
            if frame in usable and (len(window) == n_steps or episode["ending"]):
                end = t + len(window)
                is_terminal = episode["ending"] == "terminated" and end == len(rewards)
                total = sum(0.5**k * reward for k, reward in enumerate(window))
                yield (
                    padded[t : t + stack],
                    -frame,
                    total,
                    0 if is_terminal else 0.5 ** len(window),
                    padded[end : end + stack],
                )


@settings(max_examples=150)
@given(
    st.integers(0, 10**6),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(0, 5),
    st.sampled_from([0, 0.1, 0.3]),
)
def test_replay_agrees_with_lists_across_environments_episode_ends_and_wrap_around(
    seed, envs, stack, n_steps, spare, chance
):
    generator, ring = np.random.default_rng(seed), 2 * (stack + n_steps + 1) + spare
    replay = memory(capacity=ring * envs, envs=envs, stack=stack, n_steps=n_steps)
    numbers, histories = iter(range(1, 10**6)), [[] for _ in range(envs)]
    for _ in range(50):
        for history in histories:
            if not history or history[-1]["ending"]:
                history.append({"frames": [next(numbers)], "rewards": [], "ending": ""})
            episode = history[-1]
            episode["frames"].append(next(numbers))
            episode["rewards"].append(int(generator.integers(-9, 9)))
            episode["ending"] = generator.choice(["terminated", "truncated", ""], p=[chance, chance, 1 - 2 * chance])
        now = [history[-1] for history in histories]
        add(replay, *zip(*((*e["frames"][-2:], e["rewards"][-1], e["ending"]) for e in now), strict=True))
        if generator.random() < chance:
            replay.abandon(0)
            now[0]["ending"] = now[0]["ending"] or "truncated"
        expected = sorted(window for history in histories for window in naive_windows(history, ring, stack, n_steps))
        assert everything_in(replay) == expected


@pytest.mark.parametrize(("ending", "discount"), [("terminated", 0), ("truncated", 0.25)])
def test_a_window_stops_at_the_episodes_end(ending, discount):
    replay = memory(n_steps=3)
    for step in [(1, 2, 1, ""), (2, 3, 2, ending), (4, 5, 100, "")]:
        add(replay, *zip(step))
    assert everything_in(replay)[0] == ([1], -1, 2, discount, [3])  # 1 + 0.5*2, and nothing of the 100


@pytest.mark.parametrize("alpha", [0.0, 0.5, 1.0])
def test_rows_are_drawn_at_their_priorities_and_weighted_against_them(alpha):
    replay, priorities = memory(alpha=alpha), np.array([1.0, 4, 9, 0.25, 16])
    for frame in range(5):
        add(replay, [frame], [frame + 1], [0], [""])
    replay.reprioritise(np.array([2, 0, 1, 2, 3, 4]), np.array([7, *priorities]))  # the later duplicate wins
    add(replay, [5], [6], [0], [""])
    shares = np.append(priorities, 16) ** alpha  # a new row gets the largest so far
    generator = np.random.default_rng(0)
    counts = sum(np.bincount(replay.sample(generator.random(4), 1.0).rows, minlength=6) for _ in range(10_000))
    np.testing.assert_allclose(counts / 40_000, shares / shares.sum(), atol=0.006)
    batch = replay.sample(generator.random(500), 0.4)
    np.testing.assert_allclose(batch.weights, (shares[batch.rows] / shares.min()) ** -0.4, rtol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 10), st.sampled_from([0, 0.25, 1, 3, 2**20])), min_size=1), st.floats(0, 1))
def test_the_sum_tree_agrees_with_a_cumulative_sum(writes, share):
    tree, plain = sum_tree.new_tree(11), np.zeros(11)
    for leaf, value in writes:
        sum_tree.assign(tree, leaf, float(value))
        plain[leaf] = value
    rebuilt = tree.copy()
    sum_tree.rebuild(rebuilt)
    assert tree[1] == plain.sum()
    assert np.array_equal(rebuilt, tree)
    if plain.any():
        expected = min(np.searchsorted(plain.cumsum(), share * tree[1], "right"), np.flatnonzero(plain)[-1])
        found = np.zeros(1, np.int64)
        sum_tree.find(tree, np.array([share * tree[1]]), found)
        assert found[0] == expected


def test_a_million_atari_frames_take_under_7_5_gb_and_only_as_they_are_used(monkeypatch):
    monkeypatch.setattr(replay_module, "require_memory", lambda *_: None)
    before = psutil.Process().memory_info().rss
    replay = memory(ATARI, capacity=1_000_000, stack=4)
    nbytes = sum(array.nbytes for array in replay.arrays.values()) + replay.tree.nbytes
    assert nbytes <= replay_bytes(ATARI, 1, 1_000_000) < 7.5e9
    assert psutil.Process().memory_info().rss - before < 1e8


def test_a_memory_that_cannot_fit_is_refused_with_both_sizes():
    with pytest.raises(reverie.InputError, match=r"needs 7,101\.0 GB, but this machine has [\d.,]+ GB"):
        train(lambda: Match(image=(84, 84, 1)), "run", "rainbow", buffer_size=10**9)
    assert not Path("run").exists()


@pytest.fixture
def paged_run(monkeypatch):
    """Pages of 20 rows; the ring has wrapped by the last checkpoints."""
    monkeypatch.setattr(replay_module, "PAGE_BYTES", 20 * replay_bytes(layout_of(Match.observation_space), 1, 1))
    settings = {"steps": 500, "buffer_size": 400, "frame_stack": 2, "n_steps": 3, "train_freq": 25}
    return lambda out: train("toy_envs:Toy", out, "rainbow", checkpoint_every=30, **settings)


@pytest.mark.slow
def test_checkpoints_write_only_the_pages_that_changed(paged_run):
    whole, broken = paged_run("whole"), paged_run("broken")
    store = CheckpointStore(whole.path / "checkpoints")
    pages = store.load_latest(pytest.fail)["agent"]["replay"]["memory"]["pages"]
    assert len(pages) == 20
    assert len(list(store.folder.glob("*.safetensors"))) <= 20 + 3 + 2 * 3  # the states, and 3 newer pages twice
    drop_checkpoints_after(broken, 450)
    assert_same_run(whole, reverie.resume(broken, quiet=True))


def test_damage_to_a_page_that_every_checkpoint_shares_costs_only_its_rows(paged_run, capsys):
    store = CheckpointStore(paged_run("run").path / "checkpoints")
    texts = [manifest.read_text() for manifest in store.manifests()]
    shared = next(path for path in store.folder.glob("*.safetensors") if all(path.stem in text for text in texts))
    shared.write_bytes(b"rot")
    assert reverie.resume("run", steps=510).steps == 510
    printed = capsys.readouterr()
    assert "Resuming from step 500" in printed.out
    assert "1 of the memory's 20 pages are damaged" in printed.err
    saved = store.load_latest(pytest.fail)["agent"]["replay"]["memory"]
    assert 330 < np.count_nonzero(saved["priorities"]) < 365  # of 379 in an undamaged ring
