"""Changes that callbacks make to a run in progress. They are recorded, so that a resumed run has them too."""

from collections.abc import Callable
from typing import Any

from reverie.agents.protocol import Agent
from reverie.config.conditions import facts_of
from reverie.config.fields import coerce, fields_of, plain
from reverie.config.layers import after_changes
from reverie.core.errors import InputError, suggest
from reverie.envs.calls import MethodCall
from reverie.inference.policy import Policy
from reverie.robot.mirror import PolicyMirror
from reverie.training.tally import Tally

Change = dict[str, Any]  # a `step`, with a `setting` and what it goes `to`, or a `call` and its arguments


class Changes:
    """Makes a run's changes on this rank, and keeps their history."""

    def __init__(self, agent: Agent, call: Callable[[MethodCall], list[Any]], tally: Tally, command: str) -> None:
        """`call` makes a call to the environments. `command` is train or offline."""
        self.facts = facts_of(command, type(agent.policy.config))
        self.history: list[Change] = []
        self.config = agent.policy.config
        self.policy = agent.policy
        self._agent = agent
        self._call = call
        self._tally = tally
        self._shared = 0  # how many of them every rank has made

    def make(self, change: Change) -> list[Any]:
        """Makes and records one. Returns the answers to a call."""
        answers = []
        if "call" in change:
            answers = self._call(MethodCall(change["call"], change["arguments"], change["keywords"]))
        else:
            self._set(change["setting"], change["to"])
        self.history.append({"step": self._tally.step} | change)
        return answers

    def follow_first_rank(self) -> None:
        """Makes the changes that the first rank's callbacks have made since the last call. Every rank must call it."""
        ranks = self._agent.setup.ranks
        new = ranks.gather(self.history[self._shared :])[0]
        for change in new if ranks.rank else ():
            self.make(change)
        self._shared = len(self.history)

    def restore(self, history: list[Change]) -> None:
        """Sets the settings again. The environments repeat their own calls as they are brought back."""
        self.history = history
        self._shared = len(history)
        for name, value in {change["setting"]: change["to"] for change in history if "setting" in change}.items():
            self._set(name, value)

    def _set(self, name: str, stored: Any) -> None:
        self._agent.change_setting(name, coerce(fields_of(type(self.config))[name], stored))


class Curriculum:
    """What a callback with a second parameter is given. Whatever it changes takes effect from the next step."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    @property
    def policy(self) -> Policy:
        """A copy of the policy as it is now, like one from `reverie.load`. Using it changes nothing in the run."""
        return Policy(PolicyMirror(self._changes.policy).policy.requires_grad_(False))

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls a method of every training environment, and returns their answers.

        The arguments must be numbers, text, lists and dicts.
        """
        call = MethodCall.of(method, arguments, keywords)
        return self._changes.make({"call": call.name, "arguments": call.arguments, "keywords": call.keywords})

    def set(self, **settings: Any) -> None:
        """Changes settings of the agent, such as `learning_rate`. A schedule goes on from the new value."""
        fields = fields_of(type(self._changes.config))
        changeable = [name for name, field in fields.items() if field.rule.can_change]
        if fixed := [name for name in settings if name not in changeable]:
            hint = "" if fixed[0] in fields else suggest(fixed[0], changeable)
            raise InputError(
                f"A callback cannot set '{fixed[0]}'.{hint if 'Did you mean' in hint else ''} "
                f"It can set: {', '.join(changeable) or 'nothing of this agent'}."
            )
        values = {name: coerce(fields[name], value) for name, value in settings.items()}
        after_changes(fields, self._changes.facts, self._changes.config, values)
        for name, value in values.items():
            if value != self.get(name):
                self._changes.make({"setting": name, "to": plain(value)})

    def get(self, name: str) -> Any:
        """The present value of one of the agent's settings."""
        fields = fields_of(type(self._changes.config))
        if name not in fields:
            raise InputError(f"The agent has no setting '{name}'.{suggest(name, fields)}")
        return getattr(self._changes.config, name)
