"""What a function has learned of its Python values: which are inputs, and how often the others change.

It is checkpointed, so that a resumed run falls back to eager at the very call at which an unbroken one does.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from reverie.compiler.tracing.rehearsal import Recording
from reverie.compiler.tracing.trace import Untraceable

KEPT_PROGRAMS = 8  # for one set of shapes, as branches may go back and forth
MOST_SHAPES = 32
_SHORT_LIFE = 32  # in calls; tracing takes about as long as so many calls of PyTorch
_MOST_SHORT_LIVES = 8
_MOST_REPEATS = 4
REMEDY = "use it only in arithmetic with tensors, or keep it in a tensor that you change in place"


@dataclass
class History:
    """Places go by their labels, and each set of shapes and options by its text."""

    varying: list[str] = field(default_factory=list)
    constant: list[str] = field(default_factory=list)  # they changed, but cannot be inputs
    facts: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # the numbers of the latest trace
    digests: dict[str, list[str]] = field(default_factory=dict)  # of the latest few traces
    calls: int = 0
    repeats: int = 0  # traces of work that it had already traced, since the window began
    window: int = 0
    age: int = 0  # calls since the last change
    short_lives: int = 0
    changes: int = 0
    failures: int = 0  # calls in a row that could not be traced
    obstacle: str = ""  # why it runs eagerly

    def changed_numbers(self, key: str, recording: Recording) -> list[str]:
        """Those that are not as the latest trace found them."""
        before = self.facts.get(key, {})
        alike = {label: now for label, now in recording.facts.items() if len(before.get(label, ())) == len(now)}
        return [label for label, now in alike.items() if sorted(before[label]) != sorted(now)]

    def is_churning(self) -> bool:
        """Whether a window of calls has just ended in which objects kept being replaced by their like.

        A resumed run cannot tell such a trace from its first one. So they are judged in bulk, at fixed calls.
        """
        if self.calls // _SHORT_LIFE == self.window:
            return False
        repeats, self.repeats = self.repeats, 0
        return repeats > _MOST_REPEATS

    def not_yet_tried(self, labels: Iterable[str]) -> list[str]:
        """As inputs."""
        return sorted(set(labels) - {*self.varying, *self.constant})

    def add(self, key: str, recording: Recording, *, is_repeat: bool, cause: str) -> None:
        """Notes a trace. `is_repeat` says that this process had one of the same work. Gives up on too many."""
        known = self.digests.setdefault(key, [])
        if len(self.digests) > MOST_SHAPES:
            raise Untraceable(f"has been called with over {MOST_SHAPES} kinds of arguments", "keep their shapes fixed")
        digest = recording.digest
        self.changes += bool(known) and (is_repeat or digest not in known)
        if is_repeat:
            self.repeats += 1
            self.window = self.calls // _SHORT_LIFE
        elif known and digest not in known:
            self.short_lives = self.short_lives + 1 if self.age < _SHORT_LIFE else 0
            self.age = 0
            if self.short_lives > _MOST_SHORT_LIVES:
                raise Untraceable(f"depends on {cause}, which keeps changing", REMEDY)
        if digest not in known:
            known[:] = [digest, *known[: KEPT_PROGRAMS - 1]]
        self.facts[key] = recording.facts
