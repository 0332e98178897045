"""The functions that `import reverie` offers."""

from reverie.api.experiments import reproduce, sweep
from reverie.api.learning import offline, online, resume, train
from reverie.api.policies import dream, evaluate, export, load, make_env, record
from reverie.inference.policy import Policy
from reverie.tools.notebook import Run
from reverie.training.curriculum import Curriculum
from reverie.training.learner import Learner

__all__ = [
    "Curriculum",
    "Learner",
    "Policy",
    "Run",
    "dream",
    "evaluate",
    "export",
    "load",
    "make_env",
    "offline",
    "online",
    "record",
    "reproduce",
    "resume",
    "sweep",
    "train",
]
