"""A user's settings keep their types, from a flag, a file or Python, and through a stored config."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional

import numpy as np
import pytest
from planning import plan

import reverie
from reverie.cli.flags import Parser
from reverie.config.fields import fields_of
from reverie.extend import PPO, Config, setting
from reverie.storage.plan import read_plan


class Shape(enum.Enum):
    ROUND = "circle"
    SQUARE = 4


@dataclass(frozen=True, kw_only=True)
class TypedConfig(PPO.config_class):
    width: Optional[int] = setting(32, "", low=1)  # noqa: UP045
    style: Literal["Wide", "narrow"] | None = None
    depth: Literal[1, 2] = 1
    sizes: list[int] = setting([1, 2], "", high=5000)
    corner: tuple[float, float] = (0.0, 0.0)
    shape: Shape = Shape.ROUND
    folder: Path = Path("here")
    weights: dict[str, float] = setting({})
    scale: int | float = 1


class Typed(PPO):
    config_class = TypedConfig


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--width 64", 64),
        ("--width 1e2", 100),
        ("--width none", None),
        ("--style wide", "Wide"),
        ("--style none", None),
        ("--depth 2", 2),
        ("--sizes 3 4k", [3, 4000]),
        ("--corner 1,2.5", (1.0, 2.5)),
        ("--shape square", Shape.SQUARE),
        ("--shape circle", Shape.ROUND),
        ("--folder a/b", Path("a/b")),
        ("--weight a=2", {"a": 2.0}),
        ("--scale 2", 2),
        ("--scale 2.5", 2.5),
    ],
)
def test_a_flag_takes_its_type_and_keeps_it_when_stored(words, expected):
    parser = Parser("train", None)
    parser.add_fields("", fields_of(TypedConfig).values())
    given = parser.read(words.split())
    planned = plan(Typed, **given)
    Path("config.toml").write_text(planned.to_toml())
    for each in (planned, read_plan(Path("config.toml")), plan(None, None, Path("config.toml"))):
        assert repr(getattr(each.agent, *given)) == repr(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"width": 1.5}, "width must be a whole number"),
        ({"width": 0}, "width must be at least 1"),
        ({"style": "wid"}, "one of Wide, narrow, got 'wid'. Did you mean 'Wide'"),
        ({"sizes": [6000]}, "sizes must be at most 5000"),
        ({"corner": [1, 2, 3]}, "corner must be.*at most 2 items"),
        ({"shape": "oval"}, "one of round, square"),
        ({"folder": 3}, "folder must be of type Path, got 3"),
        ({"weights": {"a": "b"}}, "weights must be.*a valid number"),
        ({"gamma": True}, r"gamma must be a finite number in \[0, 1\], got True"),
        ({"rnd": "maybe"}, "rnd must be true or false"),
        ({"encoder": 3}, "encoder must be text"),
    ],
)
def test_a_misfit_is_refused_with_what_the_field_takes(given, message):
    with pytest.raises(reverie.InputError, match=message):
        TypedConfig(**given)


def test_numpys_numbers_and_peoples_spellings_are_read():
    found = plan("ppo", gamma=np.float32(0.5), n_epochs=np.int64(3), rnd=np.True_, time_limit="90m", sample="Yes")
    assert repr((found.agent.gamma, found.agent.n_epochs, found.agent.rnd)) == "(0.5, 3, True)"
    assert (found.run.time_limit, found.run.sample) == (5400, True)


@pytest.mark.parametrize(("kind", "value"), [(Parser, None), (Callable, print)])
def test_what_a_config_file_could_not_hold_is_refused(kind, value):
    config_class = dataclass(frozen=True)(type("Odd", (Config,), {"__annotations__": {"odd": kind}}))
    with pytest.raises(reverie.InputError, match="could not hold"):
        config_class(odd=value or 1)
