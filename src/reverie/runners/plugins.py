"""Files of the user's that register encoders and agents. Only a flag names one: a run folder never can."""

from pathlib import Path

from reverie.envs.source import import_code

LOADED: list[str] = []  # a sweep's processes load the same


def load_plugin(where: str) -> None:
    import_code(where)
    LOADED.append(str(Path(where).expanduser().resolve()) if where.endswith(".py") else where)
