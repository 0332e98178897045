import re
import runpy
import shutil
from pathlib import Path

import pytest
from toy_envs import Toy

import reverie
from reverie.agents.registry import BUILT_IN
from reverie.cli.commands import COMMANDS
from reverie.cli.main import main
from reverie.tools.sweeps.file import Sweep
from reverie.tools.sweeps.search import Search

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, page="docs/guide.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", page)], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    for example in blocks("python", page):
        exec(example, {})
    assert list(Path("runs").glob("*/policy.safetensors"))


def test_the_actor_critic_example_runs():
    names = {}
    exec(*blocks("py", "docs/storm.md"), names)
    assert names["metrics"]["imagined_return"] < 0


@pytest.mark.slow
def test_the_tutorial_ends_with_a_model_that_docks(capsys):
    pytest.importorskip("onnxscript")
    shutil.copytree(ROOT / "examples", "examples")
    Path("docking.toml").write_text(*blocks("toml", "docs/tutorial.md"))
    assert len(Sweep.read(Path("docking.toml")).plans()) == 6
    commands = "".join(blocks("sh", "docs/tutorial.md")).splitlines()
    assert {main(command.split()[1:]) for command in commands if "sweep" not in command} == {0}
    assert float(re.search(r"success rate (\d+)%", capsys.readouterr().out)[1]) > 80
    names = {}
    exec(*blocks("py", "docs/tutorial.md"), names)
    assert -10 <= names["force"].item() < 0


def test_the_reference_is_what_the_source_says():
    for path, page in runpy.run_path(ROOT / "docs/_build/reference.py")["PAGES"].items():
        assert path.read_text("utf-8") == page(), "Run: python docs/_build/reference.py"


def test_the_sweep_files_are_valid():
    pytest.importorskip("optuna")
    counts = []
    for text in [*blocks("toml", "docs/experiments.md"), (ROOT / "benchmarks/learning/ablations.toml").read_text()]:
        Path("sweep.toml").write_text(text)
        sweep = Sweep.read(Path("sweep.toml"))
        counts.append(len(sweep.plans()) * (Search(sweep).trials if sweep.search else 1))
    assert counts == [20, 80, 40]


def test_the_guides_config_file_is_valid():
    Path("mine.toml").write_text(*blocks("toml"))
    sizes = []
    reverie.train("ppo", lambda size: sizes.append(size) or Toy(), config="mine.toml", steps=8, quiet=True)
    assert set(sizes) == {8}


@pytest.mark.slow
def test_the_robot_example_runs_as_the_docs_give_it():
    pytest.importorskip("minari")
    shutil.copytree(ROOT / "examples", "examples")
    commands = re.findall(
        r"^reverie (.*(?:camera_robot|gantry).*)", (ROOT / "docs/demonstrations.md").read_text(), re.MULTILINE
    )
    shorter = {"2k": "20 --pretrain-updates 5", "--episodes 20": "--episodes 3"}
    commands = [re.sub("|".join(shorter), lambda found: shorter[found[0]], command) for command in commands]
    assert [main(command.split()) for command in commands] == [0] * 4


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_in_the_docs_exists(page, capsys):
    for words in [*(["train", agent] for agent in BUILT_IN), *([name] for name in COMMANDS)]:
        with pytest.raises(SystemExit):
            main([*words, "--help"])
    flag, text = r"(?<![\w-])--[a-z][a-z0-9-]+", page.read_text()
    scripts = ROOT.glob("benchmarks/*/*.py") if page.name in ("benchmarks.md", "CONTRIBUTING.md") else ()
    assert set(re.findall(flag, text)) <= {
        *re.findall(flag, capsys.readouterr().out),
        *(name for script in scripts for name in re.findall(rf'"({flag})"', script.read_text())),
        "--epsilon",  # of the agent that a page defines
        "--logdir",
        "--no-",
        "--nproc-per-node",
        "--quick",
    }
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[#)]", text))
