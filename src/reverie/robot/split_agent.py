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

from reverie.agents.base import Algorithm
from reverie.agents.components.acting import Acting
from reverie.agents.components.carried import CarriedState
from reverie.agents.components.component import Step
from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.core.user_code import overrides
from reverie.robot.mirror import PolicyMirror, Twin

_IDLE_SECONDS = 0.02
_SURVEY_SECONDS = 0.05  # between two looks at the policy's attributes, each of which takes a millisecond


def require_splittable(agent: Agent) -> Algorithm:
    """Refuses an agent whose own way of acting would be passed over."""
    name = type(agent).__name__
    if not isinstance(agent, Algorithm):
        raise InputError(f"real_time needs an agent that is built on Algorithm, and {name} is not. Leave it out.")
    for method in ("act", "observe"):
        if overrides(agent, Algorithm, method):
            raise InputError(
                f"With real_time, a copy of the agent acts on another thread, so {name}.{method} would not be called. "
                "Move that code into choose() or store(), or leave out real_time."
            )
    return agent


class SplitAgent:
    """A twin of the agent acts on a copy of the policy, which takes the weights of each update once that is whole."""

    def __init__(self, agent: Agent) -> None:
        self._agent = require_splittable(agent)
        setup = agent.setup
        self._mirror = PolicyMirror(agent.policy)
        self._twin = Twin(self._agent, self._mirror.policy)
        self._acting = Acting(self._twin.agent)
        # On the stream that updates use, an action would wait for all that they have queued.
        self._stream = torch.cuda.Stream(setup.device, priority=-1) if setup.device.type == "cuda" else None
        self._next_survey = 0.0
        self._weights_lock = threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._agent.acting.rehearse()
        self._acting.set_state(copy.deepcopy(self._agent.acting.get_state()))
        self._acting.rehearse()
        for (
            function
        ) in self._acting.functions():  # tracing takes far longer than a period, so later changes run eagerly
            function.may_trace = False
        self._wait_for_the_device()

    # The acting half

    @property
    def carried(self) -> CarriedState:
        """The state that it acts with."""
        return self._acting.carried

    def _on_its_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def act(self, observations: Observations) -> np.ndarray:
        """As `Agent.act`."""
        with self._weights_lock, self._on_its_stream():
            self._step = self._acting.act(observations)
        return self._step.command

    def observe(self, transition: Transition, when_stored: Callable[[], None], *, is_overridden: bool = False) -> None:
        """Hands the step to the learning half, which keeps the transition's arrays."""
        with self._weights_lock, self._on_its_stream():
            self._acting.observe(self._step, transition)
        step, acting_state = copy.deepcopy((self._step, self._acting.get_state()), {id(transition): transition})
        is_overridden = is_overridden or bool(transition.corrected)
        self._inbox.put(functools.partial(self._store, step, acting_state, is_overridden, when_stored))

    def abandon(self, observations: Observations) -> None:
        """As `Agent.abandon`, for the only environment."""
        self._acting.carried.restart(0)
        self._inbox.put(functools.partial(self._agent.abandon, 0, copy.deepcopy(observations)))

    @contextlib.contextmanager
    def steady_policy(self) -> Iterator[PolicyModule]:
        """The policy that acts. It takes no new weights within the block."""
        with self._weights_lock:
            yield self._mirror.policy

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
        self._publish(has_learned=agent.updates != updates or agent.acting.is_warming_up != self._acting.is_warming_up)

    def store_backlog(self, most_steps: float = math.inf) -> None:
        """With only the updates that cannot wait, such as PPO's of a full rollout."""
        for _ in range(int(min(self.backlog, most_steps))):
            self._inbox.get()()

    def _store(self, step: Step, acting_state: State, is_overridden: bool, when_stored: Callable[[], None]) -> None:
        agent = self._agent
        # So that a checkpoint holds the acting as it was at this step. Only the learner ends a warm-up.
        agent.acting.set_state(acting_state | {"is_warming_up": agent.acting.is_warming_up})
        agent.latest_step = step
        if is_overridden:
            agent.override(step.transition.action)
        else:  # it may have chosen within an older range
            step.action = agent.acting.own_actions(step.command, step.inputs)
        agent.store(step)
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
        if not (changes or has_learned or self._twin.is_behind()):
            return
        self._wait_for_the_device()
        with self._weights_lock:
            self._mirror.apply(changes)
            self._twin.exchange()
            self._acting.carried.follow_policy()
            self._acting.is_warming_up = self._agent.acting.is_warming_up
            self._wait_for_the_device()

    def _wait_for_the_device(self) -> None:
        if self._stream:
            torch.cuda.current_stream().synchronize()
