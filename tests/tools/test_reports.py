import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from fake_runs import HOSTILE, fake_run
from helpers import cli, train
from toy_envs import Constant

import reverie
from reverie.tools.reports import statistics
from reverie.tools.reports.comparison import compare
from reverie.tools.reports.runs import read_runs


def compared(score="final"):
    return compare(read_runs([Path("runs")], pytest.fail), score, pytest.fail)


def verdict(ours, theirs):
    return statistics.verdicts([(ours, theirs)])[0]


def test_the_estimates_match_hand_computed_values():
    first, second = [np.array([1.0, 2, 3, 100]), np.array([-50.0, 4, 5, 6])], [np.array([2.0, 2]), np.array([0.0, 10])]
    assert statistics.interquartile_mean(first) == (2 + 3 + 4 + 5) / 4
    assert statistics.probability_of_improvement(first, second) == (5 / 8 + 3 / 8) / 2
    assert statistics.probability_of_improvement(first[:1], second[:1]) == 5 / 8
    assert statistics.performance_profile(first, np.array([2, 5.5])).tolist() == [5 / 8, 2 / 8]
    # Resampling within each environment never mixes them, so constant ones leave no doubt.
    assert statistics.bootstrap(statistics.interquartile_mean, [np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_a_verdict_on_one_environment_is_welchs_test():
    ours, theirs = np.array([3.0, 4, 5, 7]), np.array([1.0, 1.5, 2, 2.2, 3])
    found = verdict([ours], [theirs])
    assert found.p_value == pytest.approx(scipy.stats.ttest_ind(ours, theirs, equal_var=False).pvalue)
    assert (found.word, verdict([theirs], [ours]).word) == ("better", "worse")


@pytest.mark.parametrize("envs", [1, 3])
def test_about_five_percent_of_equal_settings_are_called_unequal(envs, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_SEEDS", 1)
    scores = np.random.default_rng(0).normal(size=(3000, 2, envs, 5)) * np.arange(1, envs + 1)[:, None]
    assert 0.035 < np.mean([verdict(*pair).word != "undecided" for pair in scores]) < 0.06


def test_the_seeds_needed_follow_the_textbook():
    spread = np.array([-2, -1, 0, 1, 2]) / np.sqrt(2.5)  # a standard deviation of 1
    assert verdict([spread + 1], [spread]).more_seeds == pytest.approx(17 - 5, abs=2)
    assert verdict([spread], [spread]).more_seeds is None
    words = [verdict([np.ones(n)], [np.zeros(n)]).word for n in (1, 3, 4)]
    assert words == ["undecided", "undecided", "better"]  # constant scores: 2 / C(8, 4) is the first below 5%
    assert verdict([np.full(5, 0.1)], [np.full(7, 0.1)]).word == "undecided"


def test_runs_are_grouped_by_what_differs_and_ablations_named_by_their_change():
    full = {"double": True, "noisy": True, "n_steps": 3, "preset": "classic"}
    changes = [
        {},
        {"double": False},
        {"noisy": False},
        {"n_steps": 1},
        {"preset": "dqn", "double": False, "noisy": False, "n_steps": 1},
    ]
    for level, change in enumerate(changes):
        for seed in range(3):
            fake_run(level, 100 * level + seed, seed, threads=seed, **full | change)
    comparison = compared()
    assert list(comparison.groups)[:4] == ["baseline", "double=false", "n_steps=1", "noisy=false"]
    assert list(comparison.groups)[4] == "preset=dqn"
    assert {(each.other, each.verdict.word) for each in comparison.differences} == {("baseline", "better")}
    assert comparison.iqm["double=false"].value == pytest.approx(101 * 0.955)  # the mean of rows 91 to 100


def test_what_only_the_environment_decides_splits_no_group_and_atari_is_human_normalised():
    for agent in ("ppo", "rainbow"):
        fake_run(f"{agent}-a", 12.1 / 0.955, agent=agent, env="ALE/Boxing-v5", gamma=0.9)
        fake_run(f"{agent}-b", -20.7 / 0.955, agent=agent, env="PongNoFrameskip-v4", gamma=0.5)
    comparison = compared()
    assert (list(comparison.groups), comparison.unit) == (["ppo", "rainbow"], "human-normalised score")
    assert np.concatenate(list(comparison.strata["ppo"].values())) == pytest.approx([1, 0])


def test_runs_still_going_are_scored_at_the_same_point():
    fake_run("fast", 100, gamma=0.9)
    fake_run("new", 100, seed=1, done=0.1, gamma=0.5)
    with (fake_run("slow", 100, done=0.6, gamma=0.5) / "metrics.csv").open("a") as file:
        file.write("610,6")
    assert list(compared().scores.values()) == [57.5, 57.5]
    assert "as they stood at 60%" in reverie.report("runs", quiet=True)


def test_damaged_and_repeated_runs_are_left_out_with_a_warning(capsys):
    good = train(Constant, "runs/good")
    for name, file, contents in [
        ("a", "metrics.csv", b"\x00\xff\x81"),
        ("b", "config.toml", b"agent = "),
        ("c", "metrics.csv", b"step,episode_return\n5,x\n"),
    ]:
        Path(shutil.copytree(good, f"runs/{name}"), file).write_bytes(contents)
    resaved = Path(shutil.copytree(good, "runs/resaved"), "metrics.csv")
    resaved.write_bytes(resaved.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    status, printed, errors = cli(capsys, "report", "runs", "runs/good")
    assert (status, errors.count("Skipped a run"), errors.count("it repeats")) == (0, 3, 1)
    assert printed.splitlines()[1].split() == ["ppo", "1", "1", "5", "5"]  # one seed has no interval
    assert [
        cli(capsys, "report", *words)[0]
        for words in (["runs/a"], ["nowhere"], ["runs", "--out", "runs/good/metrics.csv"])
    ] == [2] * 3


@pytest.fixture
def hostile_runs():
    pytest.importorskip("matplotlib")
    for seed in range(3):
        fake_run("<img src=x onerror=alert(1)>", 10 + seed, seed, agent=HOSTILE)
        fake_run("plain", 50 + seed, seed)


@pytest.mark.slow
def test_every_output_keeps_names_as_text(hostile_runs, capsys):
    words = [word for suffix in ("html", "csv", "svg", "pdf") for word in ("--out", f"report.{suffix}")]
    status, printed, _ = cli(capsys, "report", "runs", *words)
    assert (status, "\x1b" in printed) == (0, False)
    with Path("report.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["setting"].startswith("'=1+1 <script>")
    assert Path("report.pdf").read_bytes().startswith(b"%PDF")
    for name in ("report.html", "report.svg"):
        text = Path(name).read_text("utf-8")
        assert "&lt;script&gt;" in text
        assert not any(tag in text for tag in ("<script", "<img", "\x1b"))


@pytest.mark.slow
def test_the_page_works_in_a_browser_and_loads_nothing(hostile_runs):
    api, browser = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if not browser:
        pytest.skip("needs chromium")
    reverie.report("runs", out="report.html", quiet=True)
    with api.sync_playwright() as playwright:
        tab, requests = (
            playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 390, "height": 800}),
            [],
        )
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(Path("report.html").resolve().as_uri())
        assert (tab.title(), len(requests)) == ("6 runs on Toy", 1)
        assert tab.locator("td.better").count() == 1
        assert tab.locator("script, img").count() == 0
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert not tab.locator("polyline").first.is_visible()
        tab.locator("summary").first.click()
        assert tab.locator("polyline").first.is_visible()
