"""A run's table reads the same however it was saved."""

from pathlib import Path

import numpy as np
import pytest

import reverie
from reverie.storage.table_file import read_chunks


def read_table(path):
    (table,) = read_chunks(path)
    return table


@pytest.mark.parametrize(
    "text",
    [
        "step,episode_return,loss\n10,1.5,\n20,-2e3,0.25\n30,1",
        "sep=;\r\nStep;Episode_Return;Loss\r\n10;1,5;\r\n20;-2,0E+03;0,25\r\n;;\r\n",
        "Run 3, by step;;\n\nstep;episode_return;loss;a, b\n10;1,5;;x\n20;-2000;0,25;\n",
        "step,episode_return,loss,\n10,1.5,,\n20,\N{MINUS SIGN}2000,0.25,\n",
        "step\tepisode_return\tloss\n10\t1.5\t\n20\t-2000\t0.25",
        '"step","episode_return","loss"\n"10","1.5",""\n"20","-2000","0.25"\n',
        'step, episode_return, loss, note\n10, 1.5, , "good, so far"\n20, -2000, 0.25, \n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    Path("metrics.csv").write_bytes(text.encode())
    expected = {"step": [10, 20], "episode_return": [1.5, -2000], "loss": [np.nan, 0.25]}
    np.testing.assert_equal(read_table(Path("metrics.csv")), expected)


def test_text_among_a_columns_numbers_is_refused_by_name():
    Path("metrics.csv").write_text("step,loss\n10,0.5\n20,#DIV/0!\n")
    with pytest.raises(reverie.InputError, match="column loss holds '#DIV/0!'"):
        read_table(Path("metrics.csv"))


@pytest.mark.parametrize("text", ["step;loss\n512;0,5\n1.024;1.475\n", 'step,loss\n512,0.5\n"1,024","1,475"\n'])
def test_thousands_separators_are_read_where_another_number_shows_the_decimal_mark(text):
    Path("metrics.csv").write_text(text)
    np.testing.assert_equal(read_table(Path("metrics.csv")), {"step": [512, 1024], "loss": [0.5, 1475]})


@pytest.mark.parametrize("text", ["step;loss\n1.024;2\n", "step,loss\n1.024,2\n"])
def test_a_step_that_may_have_a_thousands_separator_is_refused_by_name(text):
    Path("metrics.csv").write_text(text)
    with pytest.raises(reverie.InputError, match=r"'1.024' .* thousands separator"):
        read_table(Path("metrics.csv"))


def test_a_column_of_bracketed_negatives_is_not_taken_for_notes():
    Path("metrics.csv").write_text("step,loss\n10,(0.5)\n20,(1.5)\n")
    with pytest.raises(reverie.InputError, match=r"column loss holds '\(0.5\)'"):
        read_table(Path("metrics.csv"))
