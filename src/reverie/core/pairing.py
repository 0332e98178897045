"""Pairs the parts of the observation that a policy was trained on with an environment's, by their names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from reverie.core.errors import InputError, suggest
from reverie.core.observations import ObservationLayout

WHOLE = "observation"  # the name of an observation that has no keys
# These say nothing of what a part holds, so no other name contradicts them. All but the first are LeRobot's.
_GENERAL = (WHOLE, "observation.state", "observation.environment_state", "observation.image", "pixels")
_ROOT = re.compile(r"^((observations?|obs)[./])*(images[./])?")


class Part(NamedTuple):
    """A picture has a size of 0."""

    name: str
    size: int


def parts_of(layout: ObservationLayout) -> list[Part]:
    """In the order in which networks read them."""
    names = iter(name or WHOLE for name in layout.order)
    return [Part(next(names), each.span.stop - each.span.start) for each in layout.vectors] + [
        Part(name, 0) for name in names
    ]


@dataclass(frozen=True)
class Pairing:
    """A policy's parts, and the user's `keys`: for any of them, the environment's parts that stand for it."""

    parts: tuple[Part, ...]
    keys: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, layout: ObservationLayout, keys: Mapping[str, Any] | None = None) -> Self:
        """For a policy with this layout."""
        return cls(tuple(parts_of(layout)), dict(keys or {}))

    def order(self, layout: ObservationLayout) -> list[str]:
        """The names of an environment's parts, in the policy's order. Refuses what it could only pair by position."""
        theirs = parts_of(layout)
        pairs = [
            (_named(its, self.parts, "policy"), _named(ours, theirs, "environment")) for its, ours in self.keys.items()
        ]
        for part in self.parts:
            if not any(part in its for its, _ in pairs) and (found := self._counterpart(part, theirs)):
                pairs.append(([part], [found]))
        pairs.sort(key=lambda pair: self.parts.index(pair[0][0]))
        its, ours = ([part for pair in pairs for part in pair[side]] for side in (0, 1))
        if its != list(self.parts) or sorted(ours) != sorted(theirs):
            lone = [part.name for part in self.parts if part not in its] or [self.parts[0].name]
            free = [part.name for part in theirs if part not in ours] or [theirs[0].name]
            raise InputError(
                f"The policy reads {_listed(self.parts)}, but the environment gives {_listed(theirs)}. Say which is "
                f"which, as in --observation-key {lone[0]}={free[0]}. Commas join parts, in the policy's order."
            )
        for sides in pairs:
            if len({(sum(part.size for part in side), sum(not part.size for part in side)) for side in sides}) > 1:
                raise InputError(
                    f"The policy's {_listed(sides[0])} cannot be the environment's {_listed(sides[1])}. "
                    "Give both the same spaces."
                )
        return ["" if part.name == WHOLE and len(theirs) == 1 else part.name for part in ours]

    def _counterpart(self, part: Part, theirs: list[Part]) -> Part | None:
        """The part of the same name, or the only one of its kind on each side, if either name is a general one."""
        own, others = ([each for each in side if bool(each.size) == bool(part.size)] for side in (self.parts, theirs))
        same = [each for each in others if each.name == part.name]
        alike = [each for each in others if _ROOT.sub("", each.name) == _ROOT.sub("", part.name)]
        lone = others if len(own) == 1 and any(each.name in _GENERAL for each in (part, *others)) else []
        return next((found[0] for found in (same, alike, lone) if len(found) == 1), None)


def _named(names: Any, parts: tuple[Part, ...] | list[Part], whose: str) -> list[Part]:
    found = []
    for name in names if isinstance(names, list | tuple) else str(names).split(","):
        name = str(name).strip()
        alike = [part for part in parts if _ROOT.sub("", part.name) == _ROOT.sub("", name)]
        matches = [part for part in parts if part.name == name] or alike
        if len(matches) != 1:
            hint = suggest(name, [part.name for part in parts])
            raise InputError(f"observation_keys names '{name}', which is no part of the {whose}'s observation.{hint}")
        found += matches
    return found


def _listed(parts: tuple[Part, ...] | list[Part]) -> str:
    return ", ".join(
        f"{part.name} ({f'{part.size} numbers' if part.size else 'a picture'})".replace("(1 numbers", "(1 number")
        for part in parts
    )
