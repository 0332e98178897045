"""RND's settings."""

import functools
from dataclasses import dataclass

from reverie.config.conditions import ACTS
from reverie.config.fields import Config, setting

_of_rnd = functools.partial(setting, needs="rnd")


@dataclass(frozen=True, kw_only=True)
class RNDConfig(Config):
    """The fields of every agent that can add RND's bonus to its rewards."""

    rnd: bool = setting(False, "Add a bonus for novel observations (random network distillation).", needs=ACTS)
    rnd_coef: float = _of_rnd(1.0, "Weight of that bonus, which has a standard deviation of 1.", low=0, can_change=True)
    rnd_features: int = _of_rnd(128, "Width of RND's hidden layer and output.", low=1, high=8192)
    rnd_learning_rate: float = _of_rnd(1e-4, "Adam's step size for RND's predictor.", above=0)
