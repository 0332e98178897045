import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, cli, collect, make_agent, toy, train
from toy_envs import Sampled, Toy

import reverie
from reverie.agents.storm.algorithm import STORM
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.dreaming import predict
from reverie.tools.video import writer

av = pytest.importorskip("av")


def frames_of(path, fps=None):
    """With `fps`, those that a viewer shows: a GIF stores equal frames as one that lasts longer."""
    with av.open(str(path)) as file:
        return [
            frame.to_ndarray(format="rgb24")
            for frame in file.decode(video=0)
            for _ in range(round(frame.duration * frame.time_base * fps) if fps else 1)
        ]


@pytest.mark.parametrize("name", ["videos/a.mp4", "A.GIF"])
def test_a_video_has_every_step_and_changes_no_result(name, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = train("CartPole-v1", "run")
    result = reverie.evaluate(run, episodes=2, max_episode_steps=9, video=name)
    assert result == reverie.evaluate(run, episodes=2, max_episode_steps=9)
    frames = frames_of(name, fps=50)
    assert frames[0].shape == (400, 600, 3)
    assert not np.array_equal(frames[0], frames[-1])
    assert len(frames) == sum(result.lengths) + 2


def test_an_environment_that_cannot_render_shows_its_observations(capsys, monkeypatch):
    monkeypatch.setattr(writer, "MAX_GIF_FRAMES", 5)
    status, _, errors = cli(capsys, "evaluate", train(toy("Toy"), "run").path, "--episodes", 1, "--video", "a.gif")
    assert (status, len(frames_of("a.gif"))) == (0, 5)
    assert "shows its observations" in errors
    assert "first 5 of 21 frames" in errors
    assert ".mp4 or .gif" in cli(capsys, "evaluate", "run", "--video", "a.avi")[2]


@pytest.mark.slow
def test_a_dream_is_shown_beside_the_episode(capsys):
    seen = spaces.Dict(
        camera=spaces.Box(0, 255, (24, 24, 3), np.uint8),
        grid=spaces.MultiBinary((6, 6, 4)),
        joints=spaces.Box(-1, 1, (3,)),
    )
    run = train(lambda: Sampled(seen, spaces.Discrete(2)), "run", "storm", steps=64)
    assert cli(capsys, "dream", run.path, "--out", "dream.mp4")[0] == 0
    frames = frames_of("dream.mp4")
    assert len(frames) == 3
    assert frames[0].shape[1] == 2 * 260
    status, _, errors = cli(capsys, "dream", train(Toy, "other").path, "--out", "dream.gif")
    assert (status, "Only storm" in errors) == (2, True)


@pytest.mark.slow
def test_a_dream_follows_the_actions_and_sees_the_truth_only_at_its_horizon():
    agent, pool = make_agent(STORM, STORMConfig(**SMALL["storm"] | {"learning_rate": 0.01}), Toy)
    collect(agent, pool, 60, learn=True)
    generator = torch.Generator().manual_seed(0)
    frames, others = torch.randn(2, 13, 2, generator=generator)
    others[0] = frames[0]
    first, second, third = (
        predict(agent.policy, {"vector": seen}, torch.full((12, 1), action), horizon=8).rewards
        for seen, action in ((frames, 0.0), (others, 0.0), (frames, 1.0))
    )
    assert torch.equal(first[:8], second[:8])
    assert first[8] != second[8]
    assert first[0] != third[0]
