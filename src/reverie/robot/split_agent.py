"""An agent in two halves, for two threads: one only acts, and the other learns. Neither waits for the other's work."""

import contextlib
import copy
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from reverie.agents.actor import Decision
from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.agents.stock import StockAgent
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.robot.mirror import PolicyMirror

_IDLE_SECONDS = 0.02
_SURVEY_SECONDS = 0.05  # between two looks at the policy's attributes, each of which takes a millisecond


def require_splittable(agent: Agent) -> StockAgent:
    """Refuses an agent whose own way of acting would be passed over."""
    name = type(agent).__name__
    if not isinstance(agent, StockAgent):
        raise InputError(f"real_time needs a stock agent or a subclass of one, and {name} is neither. Leave it out.")
    for method in ("act", "observe"):
        if getattr(type(agent), method) is not getattr(StockAgent, method):
            raise InputError(
                f"With real_time, a copy of the actor acts on another thread, so {name}.{method} would not be called. "
                "Move that code into the policy or into store(), or leave out real_time."
            )
    return agent


class SplitAgent:
    """A second actor acts on a copy of the policy, which takes the weights of each update once that is whole."""

    def __init__(self, agent: Agent, blank: Observations) -> None:
        """`blank` is a batch like those that it will act on."""
        self._agent = require_splittable(agent)
        setup = agent.setup
        self._mirror = PolicyMirror(agent.policy)
        self._actor = type(self._agent.actor)(self._mirror.policy, setup)
        # On the stream that updates use, an action would wait for all that they have queued.
        self._stream = torch.cuda.Stream(setup.device, priority=-1) if setup.device.type == "cuda" else None
        self._next_survey = 0.0
        self._weights_lock = threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._rehearse(blank)
        self._actor.set_state(copy.deepcopy(self._agent.actor.get_state()))

    def _rehearse(self, blank: Observations) -> None:
        """Tracing takes far longer than a period, so every way of acting is traced now. Later changes run eagerly."""
        actor = self._actor
        observations = {key: np.full_like(array, key == MASK) for key, array in blank.items()}
        for is_warming_up in (True, False):
            actor.is_warming_up = is_warming_up
            actor.carried.record(actor.act(observations).action)
        for function in actor.functions():
            function.may_trace = False
        self._wait_for_the_device()

    # The acting half

    def _on_its_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def act(self, observations: Observations) -> np.ndarray:
        """As `Agent.act`."""
        with self._weights_lock, self._on_its_stream():
            self._decision = self._actor.act(observations)
        return self._decision.action

    def observe(self, transition: Transition, when_stored: Callable[[], None], *, is_overridden: bool = False) -> None:
        """Hands the step to the learning half, which keeps the transition's arrays."""
        with self._on_its_stream():
            self._actor.observe(transition, self._decision)
        decision, actor_state = copy.deepcopy((self._decision, self._actor.get_state()))
        is_overridden = is_overridden or bool(transition.corrected)
        self._inbox.put(functools.partial(self._store, transition, decision, actor_state, is_overridden, when_stored))

    def abandon(self, observations: Observations) -> None:
        """As `Agent.abandon`, for the only environment."""
        self._actor.carried.restart(0)
        self._inbox.put(functools.partial(self._agent.abandon, 0, observations))

    @contextlib.contextmanager
    def steady_policy(self) -> Iterator[PolicyModule]:
        """The policy that acts. It takes no new weights within the block."""
        with self._weights_lock:
            yield self._actor.policy

    # The learning half

    @property
    def backlog(self) -> int:
        """How many steps wait to be stored."""
        return self._inbox.qsize()

    def work(self, most_steps: float = math.inf) -> None:
        """Stores the steps that wait, and then makes one update if one is owed. With neither to do, it waits a bit."""
        agent = self._agent
        updates = agent.updates
        if self.backlog or agent.owed_updates:
            self.store_backlog(most_steps)
        else:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=_IDLE_SECONDS)()
        if agent.owed_updates:
            self._update(most=1)
        self._publish(has_learned=agent.updates != updates or agent.actor.is_warming_up != self._actor.is_warming_up)

    def store_backlog(self, most_steps: float = math.inf) -> None:
        """With only the updates that cannot wait, such as PPO's of a full rollout."""
        for _ in range(int(min(self.backlog, most_steps))):
            self._inbox.get()()

    def _store(
        self,
        transition: Transition,
        decision: Decision,
        actor_state: State,
        is_overridden: bool,
        when_stored: Callable[[], None],
    ) -> None:
        agent = self._agent
        # So that a checkpoint holds the actor as it was at this step. Only the learner ends a warm-up.
        agent.actor.set_state(actor_state | {"is_warming_up": agent.actor.is_warming_up})
        agent.decision = decision
        if is_overridden:
            agent.override(transition.action)
        agent.store(transition, decision)
        when_stored()
        self._update(most=0)

    def _update(self, most: int) -> None:
        self._agent.most_updates = most
        self._agent.update()

    def _publish(self, *, has_learned: bool) -> None:
        """Hands the acting copy the weights, and any attribute of the policy that has changed."""
        changes = []
        if time.monotonic() >= self._next_survey:
            changes = self._mirror.find_changes()
            self._next_survey = time.monotonic() + _SURVEY_SECONDS
        if not (changes or has_learned):
            return
        self._wait_for_the_device()
        with self._weights_lock:
            self._mirror.apply(changes)
            self._actor.is_warming_up = self._agent.actor.is_warming_up
            self._wait_for_the_device()

    def _wait_for_the_device(self) -> None:
        if self._stream:
            torch.cuda.current_stream().synchronize()
