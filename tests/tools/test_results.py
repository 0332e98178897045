"""What a paper is built from: tables, labels, panels and published scores."""

import csv
import itertools
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from fake_runs import HOSTILE, fake_run
from helpers import cli, train
from toy_envs import Constant

import reverie
from reverie.tools.reports import statistics
from reverie.tools.reports.comparison import smoothed
from reverie.tools.reports.digest import MOST_ROWS, Digest
from reverie.tools.reports.fonts import fonts_for
from reverie.tools.reports.references import read_references
from reverie.tools.reports.runs import read_run

pytest.importorskip("pandas")
pytest.importorskip("matplotlib")


@pytest.fixture
def runs():
    """Each scores 0.955 of its level."""
    for seed in range(3):
        fake_run("low", 100 + seed, seed, gamma=0.9, hidden_sizes=[8, 8], env_args={"size": 4}, loss="huber")
        fake_run("high", 200 + seed, seed, gamma=0.99, hidden_sizes=[8, 8], env_args={"size": 4}, loss="huber")


def long_run(name, rows):
    folder = fake_run(name, 1, steps=rows)
    lines = (f"{step},{'' if step % 7 else step},0.25,{step / 100}\n" for step in range(1, rows + 1))
    with (folder / "metrics.csv").open("w") as file:
        file.writelines(["step,episode_return,loss,wall_time\n", *lines])
    return folder


def rows_of(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_results_has_a_row_for_each_run_and_step_with_the_settings(runs):
    table = reverie.results("runs")
    assert len(table) == 600
    assert list(table.columns[:4]) == ["run", "step", "episode_return", "logged_loss"]
    last = table[table.step == 1000]
    assert last.groupby("gamma").episode_return.mean().to_dict() == {0.9: 101, 0.99: 201}
    assert last.set_index("run").seed.to_dict() == {f"runs/{n}-{s}": s for n in ("high", "low") for s in range(3)}
    assert {*table.hidden_sizes, *table["env_args.size"], *table.loss} == {(8, 8), 4, "huber"}
    assert len(reverie.results(["runs/low-0", Path("runs/low-1")], "runs/low-0")) == 200


def test_results_reads_evaluations_and_skips_what_is_damaged(capsys):
    run = train(Constant, "runs/good", eval_every=128, eval_episodes=1)
    Path(shutil.copytree(run, "runs/bad"), "evaluations.csv").write_text("step,mean_return\n5,1\n6,x\n")
    assert reverie.results("runs", table="evaluations")[["step", "mean_return"]].values.tolist() == [[128, 5], [256, 5]]
    assert "Skipped a run" in capsys.readouterr().err
    with pytest.raises(reverie.InputError, match=r"row in cloning\.csv"):
        reverie.results("runs", table="cloning")


def test_holms_correction_matches_a_worked_example():
    spread = np.array([-2, -1, 0, 1, 2]) / np.sqrt(2.5)
    pairs = [([spread + gap], [spread]) for gap in (1.7, 3.0, 1.6)]
    middle, lowest, highest = (statistics.verdicts([pair])[0].p_value for pair in pairs)
    assert highest < 0.05 < 2 * middle
    found = statistics.verdicts(pairs)
    assert [each.p_value for each in found] == pytest.approx([2 * middle, 3 * lowest, 2 * middle])
    assert [each.word for each in found] == ["undecided", "better", "undecided"]


def test_of_many_equal_settings_one_report_in_twenty_has_any_verdict(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_SEEDS", 1)
    reports = [
        statistics.verdicts([(other, scores[0]) for other in scores[1:]])
        for scores in np.random.default_rng(0).normal(size=(500, 8, 1, 5))
    ]
    assert 0.01 < np.mean([any(each.word != "undecided" for each in report) for report in reports]) < 0.065


def test_one_seed_has_no_interval():
    assert np.isnan(statistics.bootstrap(statistics.interquartile_mean, [np.ones(1), np.arange(3.0)])[1:]).all()
    curve = statistics.mean_curve(np.array([[1.0, 2], [3, np.nan]]))
    assert (curve.value.tolist(), np.isnan(curve.low).tolist()) == ([2, 2], [False, True])
    fake_run("only", 100)
    reverie.report("runs", out=["a.csv", "a.png"], quiet=True)
    assert [rows_of("a.csv")[0][name] for name in ("iqm", "iqm_low")] == ["95.5", ""]


def test_labels_a_baseline_and_another_metric(runs, capsys):
    words = ["--label", "gamma=0.9=γ=0.9", "--baseline", "γ=0.9", "--metric", "info_cost", "--out", "a.csv"]
    assert cli(capsys, "report", "runs", *words)[0] == 0
    found = {(row["setting"], row["score"], row["verdicts"]) for row in rows_of("a.csv") if row["seed"] == "0"}
    assert found == {("γ=0.9", "-100.0", ""), ("gamma=0.99", "-200.0", "against γ=0.9: lower")}


def test_a_folders_label_sets_apart_runs_with_the_same_settings(runs):
    shutil.copytree("runs/low-0", "after/low-0")
    reverie.report(["runs", "after"], labels={Path("after"): "new code"}, baseline="after", out="a.csv", quiet=True)
    assert [row["setting"] for row in rows_of("a.csv")] == ["new code", *["gamma=0.9"] * 3, *["gamma=0.99"] * 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--metric info_speed", "--log-info"),
        ("--panel iqn", "Did you mean 'iqm'"),
        ("--label gama=0.9=a", "no setting or folder"),
        ("--label gamma=0.9=gamma=0.99", "is another setting's"),
        ("--baseline runs", "does not name one setting"),
        ("--separate --out a.csv", "is for figures"),
        ("--separate-tables --out a.pdf", "is for LaTeX"),
        ("--figure-size 3x2 --out a.html", "is for figures"),
        ("--figure-size 3 --out a.pdf", "a width and a height"),
        ("--figure-size 2x1 --out a.pdf", "do not fit"),
        ("--smooth 0.1 --out a.tex", "is for plots"),
        ("--smooth 0.9 --out a.pdf", "smooth must be in"),
        ("--maths --out a.csv", "is for plots and LaTeX"),
        (r"--maths --label gamma=0.9=$\input{x}$ --out a.tex", "cannot be drawn"),
        ("--tidy a.csv --out a.csv", "both out and tidy"),
        ("--reference a.csv --out a.csv", "holds the published scores"),
        ("--reference nowhere.csv", "Cannot read the published scores"),
    ],
)
def test_a_choice_that_means_nothing_is_refused(runs, words, message, capsys):
    status, _, errors = cli(capsys, "report", "runs", *words.split())
    assert (status, message in errors) == (2, True), errors


def test_each_panel_gets_a_file_with_the_published_line(runs):
    Path("paper.csv").write_text("env,label,score\ntoy,Smith et al.,150\nOther-v0,Smith et al.,1\n")
    panels = ["steps", "info_cost", "iqm"]
    text = reverie.report("runs", out="f/a.svg", panels=panels, separate=True, reference="paper.csv", quiet=True)
    assert text.splitlines()[1].split() == ["Toy", "96.5", "±", "0.955", "192", "±", "0.955", "150"]
    pictures = {path.name: path.read_text("utf-8") for path in Path("f").iterdir()}
    lines = {name: picture.count("stroke: #555555") - 1 for name, picture in pictures.items()}  # one is the legend's
    assert lines == {"a-steps.svg": 1, "a-info_cost.svg": 0, "a-iqm.svg": 1}
    assert all(picture.count('id="axes_') == 1 for picture in pictures.values())


@pytest.mark.parametrize(
    "text",
    [
        "env,label,score\nALE/MsPacman-v5,DER,1204.1\n",
        "# From the paper, table 1\r\nMethod;Game;Score\r\nDER;Ms Pacman;1204,1\r\n;;\r\n",
        "game\tDER\tother\nMs.\xa0Pac-Man\t1204.1\tN/A\n",
        "env,score\nMsPacman,1204.1",
        "env,algo,score\nMsPacman,DER,1204.1",
        ",score,std,source,algo,env\n0,1204.1,3,Table 2,DER,MsPacman",
        'env,label,score\nMsPacman,DER,"1,204.1"',
        "env;label;score\nMsPacman;DER;1.204,1",
        "env;label;score\nMsPacman;DER;1\u202f204,1",
    ],
)
def test_published_scores_read_the_same_however_they_are_laid_out(text):
    Path("DER.csv").write_bytes(text.encode("utf-16"))
    assert read_references([Path("DER.csv")], ["ALE/MsPacman-v5"], pytest.fail) == {"DER": {"ALE/MsPacman-v5": 1204.1}}


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ('env,DER\nAlien,"1,475"\nPong,-19.3', [1475, -19.3]),
        ("env;DER\nAlien;1,475\nPong;-19.3", [1475, -19.3]),
        ("env;DER\nAlien;1.475\nPong;-19,3", [1475, -19.3]),
        ("env\tDER\nAlien\t1,475\nPong\t\N{MINUS SIGN}19,3", [1.475, -19.3]),
        ("env;DER\nAlien;１.５\nPong;-19,3", [1.5, -19.3]),
        ("env,DER\nAlien,1.475\nPong,-19", [1.475, -19]),
    ],
)
def test_a_published_table_has_one_decimal_mark(text, scores):
    Path("paper.csv").write_text(text, "utf-8")
    assert list(read_references([Path("paper.csv")], ["Alien", "Pong"], pytest.fail)["DER"].values()) == scores


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_published_methods_stay_apart_in_any_order_of_the_columns(order):
    rows = [["env", "algo", "score"], ["Alien", "x²", "1"], ["Pong", "SPR", "2"]]
    Path("paper.csv").write_text("\n".join(",".join(row[place] for place in order) for row in rows), "utf-8")
    found = read_references([Path("paper.csv")], ["Alien", "Pong"], pytest.fail)
    assert found == {"x²": {"Alien": 1}, "SPR": {"Pong": 2}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env,label,score\nToy,a,1,204", "more cells"),
        ("env,score\nToy,high", "'high'"),
        ("env,score\nToy,19.3¹", "'19.3¹'"),
        ("a,b\n1,2", "names the env column"),
        ("env,a\nToy,1\nToy,2", "second score"),
        ("env;a\nToy;1,475\nPong;-19", "write 1475 or 1,4750"),
        ("env;a\nToy;1.475", "write 1475 or 1.4750"),
        ("env;a\nToy;1,475\nPong;2.5\nAlien;2,5", "write 1475 or 1,4750"),
        ("env,learner,score\nToy,a,1\nPong,b,2", "'learner' is not understood"),
        ("env,DER,SPR,Mean\nToy,1,3,2", "'DER' is not understood"),
        ("env,algo,final\nToy,a,1", "none named score"),
        ("env,score,score\nToy,1,2", "two columns"),
        ("env,label,score\nToy,a,1\n,b,2", "no label, or no environment"),
        ("env,label,score\nPong,a,1\nToy,,2", "no label, or no environment"),
    ],
)
def test_published_scores_that_could_be_misread_are_refused(text, message):
    Path("paper.csv").write_text(text, "utf-8")
    with pytest.raises(reverie.InputError, match=rf"paper\.csv.*{message}"):
        read_references([Path("paper.csv")], ["Toy"], pytest.fail)


def test_maths_in_a_label_is_typeset_only_when_asked_for(runs):
    labels = {"gamma=0.9": r"$\gamma_1 = 0.9$ & a_b", "gamma=0.99": "5 $ each"}
    for maths in (False, True):
        reverie.report("runs", out=["a.svg", "a.tex"], labels=labels, panels="iqm", maths=maths, quiet=True)
        drawn = "".join(ElementTree.parse("a.svg").getroot().itertext())
        assert (drawn.count("γ"), drawn.count("gamma"), drawn.count("5 $ each")) == (2 * maths, 2 - 2 * maths, 2)
        text = Path("a.tex").read_text("utf-8")
        assert (r"$\gamma_1 = 0.9$ \& a\_b" in text, r"5 \$ each" in text) == (maths, True)


def test_a_figure_has_the_size_that_is_asked_for_and_each_table_a_file(runs, capsys):
    words = "--out f/a.svg --out f/a.tex --separate --separate-tables --panel steps --panel iqm --figure-size 3.5x2.5"
    assert cli(capsys, "report", "runs", *words.split())[0] == 0
    picture = ElementTree.parse("f/a-steps.svg").getroot()
    assert (picture.get("width"), picture.get("height")) == ("252pt", "180pt")
    counts = {path.name: path.read_text().count("begin{tabular}") for path in Path("f").glob("*.tex")}
    assert counts == {"a-environments.tex": 1, "a-settings.tex": 1, "a-verdicts.tex": 1}


def test_smoothing_averages_neighbours_and_changes_no_line_and_no_score():
    np.testing.assert_allclose(smoothed(np.array([np.nan, 0, 0, 3, 0, 0]), 0.5), [np.nan, 0, 1, 1, 1, 0])
    np.testing.assert_allclose(smoothed(np.arange(80.0), 0.3), np.arange(80.0))
    (fake_run("peak", 1, steps=100) / "metrics.csv").write_text("step,episode_return\n25,0\n50,9\n75,0\n100,1\n")
    report = reverie.report("runs", out="a.svg", panels="steps", smooth=0.5, quiet=True)
    heights = [float(text) for text in re.findall(r">(\d)</text>", Path("a.svg").read_text())]
    assert max(heights) < 7
    assert report == reverie.report("runs", quiet=True)


def test_the_tidy_table_has_every_logged_row_and_no_formula(runs):
    reverie.report("runs", tidy="tidy.csv", labels={"gamma=0.9": "=1+1"}, quiet=True)
    rows = rows_of("tidy.csv")
    assert len(rows) == 600
    assert list(rows[99].values()) == ["'=1+1", "Toy", "runs/low-0", "0", "1000", "100.0", "", "10.0", "-100.0"]


def test_latex_keeps_names_as_text(runs):
    labels = {"gamma=0.9": r"[a_b] & 5% \input{x} #1 ~^ $ --x <y>", "gamma=0.99": "*" + HOSTILE}
    reverie.report("runs", out="table.tex", labels=labels, quiet=True)
    text = Path("table.tex").read_text("utf-8")
    assert r"{[}a\_b{]} \& 5\% \textbackslash{}input\{x\} \#1 " in text
    assert r"Toy & 192 $\pm$ 0.955 & 96.5 $\pm$ 0.955 \\" in text
    if shutil.which("pdflatex") and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout:
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
        assert subprocess.run(["pdflatex", "-halt-on-error", paper], capture_output=True).returncode == 0


def test_a_long_log_is_scored_exactly_and_its_curve_is_kept():
    run = read_run(long_run("long", 60_000))
    returns = np.arange(7, 60_001, 7)
    assert run.score("final", 1) == pytest.approx(returns[returns > 54_000].mean(), rel=1e-12)
    assert run.score("mean", 0.5) == pytest.approx(returns[returns <= 30_000].mean(), rel=1e-12)
    means = run.metrics.means
    assert MOST_ROWS / 2 < len(means["step"]) <= MOST_ROWS
    np.testing.assert_allclose(means["episode_return"], means["step"], atol=7)


def test_a_log_that_stops_being_plain_half_way_is_read_once():
    path = long_run("long", 60_000) / "metrics.csv"
    with path.open("a") as file:
        file.write('"60001","1","1","1"\n')
    assert Digest.read(path).rows == 60_001


@pytest.mark.slow
def test_a_reports_memory_does_not_grow_with_the_rows():
    peaks = []
    for rows in (30_000, 90_000):
        run = long_run(str(rows), rows)
        tracemalloc.start()
        reverie.report(run, quiet=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_letter_that_no_font_has_is_shown_by_its_code_with_a_warning(runs, capsys):
    letter = "\U00018b00"  # Khitan
    if not fonts_for(letter)[1]:
        pytest.skip("a font has it")
    options = {"panels": "steps", "baseline": "gamma=0.9", "quiet": True}
    reverie.report("runs", out="a.png", labels={"gamma=0.9": letter}, **options)
    assert "No installed font has" in capsys.readouterr().err
    reverie.report("runs", out="b.png", labels={"gamma=0.9": ascii(letter)[1:-1]}, **options)
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_chinese_labels_are_drawn_with_an_installed_font(runs):
    if fonts_for("基线")[1]:
        pytest.skip("needs a Chinese font")
    for label in ("基线", "线基"):  # as boxes they would look alike
        reverie.report("runs", out=f"{label}.png", labels={"gamma=0.9": label}, panels="steps", quiet=True)
    assert Path("基线.png").read_bytes() != Path("线基.png").read_bytes()


def test_a_notebook_shows_a_run_and_a_report_as_a_curve_and_a_table(monkeypatch):
    run = train(Constant, "runs/<b>")
    report = reverie.report(run, labels={"ppo": "<b>"}, quiet=True)
    assert isinstance(run, reverie.Run)
    assert pickle.loads(pickle.dumps(report)) == report
    for cell in (run._repr_html_(), report._repr_html_()):
        assert ("<svg" in cell, "<table" in cell, "&lt;b&gt;" in cell, "<b>" in cell) == (True, True, True, False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "<polyline" in run._repr_html_()
    shutil.rmtree(run)
    assert "256" in run._repr_html_()
