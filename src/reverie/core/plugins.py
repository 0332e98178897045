"""Files of the user's that register encoders and agents, or define subclasses. Only a flag names one."""

from pathlib import Path

from reverie.core.user_code import import_code

LOADED: list[str] = []  # a sweep's processes load the same


def load_plugin(where: str) -> None:
    """Imports a file or a module, and remembers it for the processes of a sweep."""
    import_code(where)
    name = str(Path(where).expanduser().resolve()) if where.endswith(".py") else where
    if name not in LOADED:
        LOADED.append(name)


def reload_plugins() -> None:
    """Imports again those that have been edited. One whose file is gone is a plugin no longer."""
    LOADED[:] = [name for name in LOADED if not name.endswith(".py") or Path(name).is_file()]
    for name in LOADED:
        import_code(name)
