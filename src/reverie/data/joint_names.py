"""Keeps datasets from being mixed by position where they name their numbers differently."""

from collections.abc import Sequence

from reverie.data.keys import dotted
from reverie.data.stored import Misfit, Name, StoredEpisode


class JointNames:
    """A name for each column of an action row, or of the observation's vector. One that is not known is empty."""

    def __init__(self, size: int, inherited: Sequence[str]) -> None:
        self._names = list(inherited) if len(inherited) == size else [""] * size
        self._whose = "the policy to start from has" if any(self._names) else "earlier demonstrations have"

    @property
    def known(self) -> tuple[str, ...]:
        """Empty if none is."""
        return tuple(self._names) if any(self._names) else ()

    def add(self, episode: StoredEpisode, columns: Sequence[Name], span: slice) -> None:
        """These stored columns, side by side, fill that span. Raises `Misfit` if they have other names."""
        given = [label for column in columns for label in episode.labels.get(column, ())]
        known = self._names[span]
        if len(given) != len(known):  # some have no names
            return
        if any(old and old != new for old, new in zip(known, given, strict=True)):
            raise Misfit(
                f"{','.join(dotted(*column) for column in columns)} holds [{', '.join(given)}], but {self._whose} "
                f"[{', '.join(known)}] there. Store the same joints in the same order, and give them the same names "
                "in meta/info.json",
                has_fix=True,
            )
        self._names[span] = given
