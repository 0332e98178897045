"""Results that show themselves in a notebook."""

from dataclasses import dataclass

from reverie.training import launch


@dataclass(frozen=True)
class Run(launch.Run):
    """A run that has ended. It can be passed wherever a run folder is expected, and a notebook shows its curve.

    It has `path`, `steps`, the last logged `episode_return`, and `finished`, which is False if the time limit or a
    callback stopped it first.
    """

    @classmethod
    def of(cls, run: launch.Run) -> "Run":
        """A runner's result, as users get it."""
        return cls(**vars(run))

    def _repr_html_(self) -> str:
        from reverie.tools.reports.page import folder_as_cell

        return folder_as_cell(self.path, vars(self))
