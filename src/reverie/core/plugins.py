"""Files of the user's that register encoders and agents, or define subclasses. Only a flag names one."""

from pathlib import Path

from reverie.core.user_code import import_code

LOADED: list[str] = []  # a sweep's processes load the same


def load_plugin(where: str) -> None:
    """Imports a file or a module, and remembers it for the processes of a sweep."""
    import_code(where)
    LOADED.append(str(Path(where).expanduser().resolve()) if where.endswith(".py") else where)
