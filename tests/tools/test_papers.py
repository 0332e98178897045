"""The papers' protocols and presets."""

import csv
from pathlib import Path

import pytest
from helpers import cli

from reverie.agents.registry import AGENTS
from reverie.storage.plan import plan_new_run
from reverie.tools.papers.protocols import Paper, paper_names
from reverie.tools.reports.references import read_references


@pytest.mark.parametrize("name", paper_names())
def test_every_task_of_a_protocol_exists_and_has_a_published_score(name):
    pytest.importorskip("metaworld")  # stands for the full install
    paper = Paper.named(name)
    tasks = paper.tasks([])
    published = read_references([paper.published], tasks, pytest.fail)
    assert published
    assert all(list(scores) == tasks for scores in published.values())
    settings = {key: value for key, value in paper.sweep.items() if key not in ("agent", "grid")}
    for task in tasks:
        assert plan_new_run(paper.sweep["agent"], task, None, settings)[0].preset == settings["preset"]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("cartpole-swingup", (550_000, 3, 256, 1_000_000, 0)),
        ("cartpole-swingup_sparse", (1_550_000, 3, 256, 1_000_000, 0)),
        ("walker-walk", (550_000, 1, 512, 1_000_000, 0)),
        ("walker-run", (1_550_000, 1, 512, 1_000_000, 0)),
        ("cheetah-run", (1_550_000, 3, 256, 1_000_000, 0)),
        ("quadruped-run", (1_550_000, 3, 256, 100_000, 2)),
    ],
)
def test_cqns_control_preset_has_the_authors_settings_for_each_task(task, expected):
    pytest.importorskip("shimmy")
    plan = plan_new_run("cqn", f"dm_control/{task}-v0", None, {"preset": "control"})[0]
    agent, arguments = plan.agent, plan.run.env_args
    assert (plan.run.steps, agent.n_steps, agent.batch_size, agent.buffer_size, *arguments["cameras"]) == expected
    assert (arguments["action_repeat"], arguments["shadows"]) == (2, True)
    assert plan_new_run("cqn", plan.env_name, None, {"preset": "control", "n_steps": 5})[0].agent.n_steps == 5


def test_the_atari_presets_evaluate_as_their_references_do():
    presets = [("storm", "atari-100k"), ("rainbow", "atari-100k"), ("rainbow", "atari-200m")]
    storm, *rainbows = (AGENTS[agent].preset(name).values for agent, name in presets)
    assert all(each["sample"] and each["life_loss_keeps_memory"] for each in (storm, *rainbows))
    assert (storm["eval_episodes"], {each["priority_loss"] for each in rainbows}) == (20, {"cross_entropy"})


@pytest.mark.slow
def test_reproduce_runs_some_tasks_and_reports_them_beside_the_published_scores(capsys):
    pytest.importorskip("mujoco")
    words = ["reproduce", "PPO_mujoco", "--env", "hopper", "--seeds", 1, "--steps", 2048]
    status, printed, errors = cli(capsys, *words)
    assert (status, "2,383" in printed, "without your steps" in errors) == (0, True, True)
    with Path("runs/ppo-mujoco/report.csv").open() as file:
        assert [(row["env"], row["seed"]) for row in csv.DictReader(file)] == [("Hopper-v5", "1")]
    assert "Published CleanRL" in Path("runs/ppo-mujoco/report.tex").read_text()
    assert "1 are already finished" in cli(capsys, *words)[1]
    assert "has no task 'Pong'" in cli(capsys, "reproduce", "ppo-mujoco", "--env", "Pong")[2]
