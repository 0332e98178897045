"""The table of metrics gains columns, and is cut back to a checkpoint."""

import contextlib
import csv
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from reverie.core.errors import InputError
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.storage.table_file import read_chunks

METRICS = Path("metrics.csv")


def open_logs(marks=None, declared=("loss",)):
    return contextlib.closing(Logs(RunFolder("."), declared, marks or {}))


def column(name):
    with METRICS.open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["loss_decay", 'a, "b"', "two\nlines", ";" * 30, "λ"])
def test_a_new_name_adds_a_column_that_survives_a_resume_and_reaches_reports(name):
    with open_logs() as logs:
        logs.add_metrics({"step": 1, "loss": 0.5})
        logs.add_metrics({"step": 2, "loss": 0.25, name: 7})
        marks = logs.sync()
    with open_logs(marks) as logs:
        logs.add_metrics({"step": 3, name: 8})
    assert column(name) == ["", "7", "8"]
    assert column("loss") == ["0.5", "0.25", ""]
    np.testing.assert_array_equal(next(read_chunks(METRICS))[name], [np.nan, 7, 8])


def test_a_column_that_came_after_the_checkpoint_is_cut_with_its_rows():
    with open_logs() as logs:
        logs.add_metrics({"step": 1, "early": 1})
        marks = logs.sync()
        at_checkpoint = METRICS.read_bytes()
        logs.add_metrics({"step": 2, "late": 2})
    with open_logs(marks):
        assert METRICS.read_bytes() == at_checkpoint


def test_an_older_table_gains_undeclared_columns_only():
    METRICS.write_text("step,old\n1,5\n")
    with open_logs({"metrics_rows": 1}) as logs:
        logs.add_metrics({"step": 2, "loss": 0.5, "mine": 3})
    assert METRICS.read_text() == "step,old,mine\n1,5,\n2,,3\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Step;loss;notes\r\n1;0,5;good, café\r\n;;\r\n2;0,25;\r\n3;9;late\r\n", "cp1252"),
        ("My run\nstep\tloss\tnotes\n1\t0.5\tgood, café\n2\t0.25\n", "utf-16"),
        ('step,loss,notes\n1.0,0.5,"good, café"\n2.0,0.25,\n3,\0\0\0\0\0\0', "utf-8"),
    ],
)
def test_a_table_that_a_spreadsheet_saved_is_continued_with_its_notes(text, encoding):
    METRICS.write_bytes(text.encode(encoding))
    with open_logs({"metrics_rows": 2, "metrics_columns": 2}) as logs:
        logs.add_metrics({"step": 3, "loss": 0.125})
    assert METRICS.read_text("utf-8") == 'step,loss,notes\n1,0.5,"good, café"\n2,0.25,\n3,0.125,\n'


def test_a_table_that_cannot_be_continued_is_left_as_it_is():
    METRICS.write_text("step;loss\n1.024;2\n")
    with pytest.raises(InputError, match="thousands separator"):
        open_logs({"metrics_rows": 1})
    assert METRICS.read_text() == "step;loss\n1.024;2\n"


def test_an_open_tensorboard_follows_a_run_through_its_resumes():
    Path("run").mkdir()
    watching = EventAccumulator("run")

    def log(marks, steps, value):
        """Returns the marks of a checkpoint after the first row."""
        logs = Logs(RunFolder("run"), (), marks)
        saved = []
        for step in steps:
            logs.add_metrics({"step": step, "episode_return": value})
            saved.append(logs.sync())
        logs.close()
        return saved[0]

    def curve(reader):
        events = reader.Reload().Tensors("episode_return")
        return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]

    marks = log({}, [10, 20, 30, 40], 1)
    assert curve(watching) == [(10, 1), (20, 1), (30, 1), (40, 1)]
    marks = log(marks, [20, 30], 2)
    assert curve(watching) == curve(EventAccumulator("run")) == [(10, 1), (20, 2), (30, 2)]
    log(log(marks, [30], 3), [40], 4)
    assert curve(watching) == curve(EventAccumulator("run")) == [(10, 1), (20, 2), (30, 3), (40, 4)]
    assert len(list(Path("run").glob("events.*"))) == 3  # the last resume had nothing to cut
