"""What a step-by-step learner saves beside its agent."""

from reverie.agents.components.carried import CarriedState
from reverie.core.observations import Observations
from reverie.core.seeds import derive_generator
from reverie.core.state import Stateful, keys
from reverie.storage.plan import Plan


class LearnerProgress(Stateful):
    """Its counts, its mode, and where it is in its episode."""

    stored_keys = keys(
        "steps", "episodes_begun", "in_episode", "is_frozen", "is_greedy", "memory", "latest", "generator"
    )

    def __init__(self, plan: Plan, memory: CarriedState, latest: Observations) -> None:
        self.steps = 0
        self.episodes_begun = 0
        self.in_episode = False
        self.is_frozen = False
        self.is_greedy = True
        self.memory = memory
        self.latest = latest  # the observation that the last step reached
        self.generator = derive_generator(plan.run.seed, "frozen")
