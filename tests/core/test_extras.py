import json
import sys
from pathlib import Path

import pytest

from reverie.core import errors, extras


@pytest.fixture(autouse=True)
def stand_in_for_run_py(monkeypatch):
    """It "installs" a module of the extra's name into the current folder."""
    Path("run.py").write_text("import sys\nopen(sys.argv[2] + '.py', 'w').write('command = ' + repr(sys.argv[1]))")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(extras, "RECORD", Path("setup.json"))
    monkeypatch.setattr(errors, "add_extra", extras.add_extra.__wrapped__)
    yield
    sys.modules.pop("simulator", None)


def test_in_run_pys_environment_an_extra_is_installed_when_it_is_first_needed():
    Path("setup.json").write_text(json.dumps({"script": "run.py", "extras": ["report"]}))
    assert errors.import_extra("simulator", "simulator").command == "setup"


@pytest.mark.parametrize("installed", [None, ["all"], ["simulator"]])
def test_elsewhere_and_a_second_time_nothing_is_installed(installed):
    if installed:
        Path("setup.json").write_text(json.dumps({"script": "run.py", "extras": installed}))
    with pytest.raises(errors.InputError, match=r"reverie\[simulator\]"):
        errors.import_extra("simulator", "simulator")
