"""Finds an environment's own methods through its wrappers, and calls them for a curriculum."""

import json
from typing import Any, NamedTuple

from reverie.core.errors import Halted, InputError, describe, halt_within, suggest
from reverie.envs.snapshot import layers_of


class MethodCall(NamedTuple):
    """Its arguments are JSON values, so that a checkpoint holds exactly what the environment was given."""

    name: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @classmethod
    def of(cls, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "MethodCall":
        """From what a user passed. Tuples, arrays and tensors become lists."""
        try:
            return cls(*json.loads(json.dumps([name, arguments, keywords], default=lambda value: value.tolist())))
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise InputError(
                f"The arguments of {name}() cannot be recorded for a resume. Pass numbers, text, lists and dicts."
            ) from None

    def make(self, method: Any) -> Any:
        """Calls the method on a copy of the arguments, which it is free to keep and change."""
        arguments, keywords = json.loads(json.dumps([self.arguments, self.keywords]))
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            kind = Halted if halt_within(error) else InputError
            raise kind(f"The environment's {self.name}() raised {describe(error)}.") from error


def find_method(env: Any, name: str) -> Any:
    """The outermost wrapper's method of that name, or else the environment's, or None."""
    return next((method for layer in layers_of(env) if callable(method := getattr(layer, name, None))), None)


def own_methods(env: Any) -> list[str]:
    """The public methods that the environment and its wrappers add to Gymnasium's."""
    own: set[str] = set()
    usual = {"reset", "step", "render", "close"}
    for base in (base for layer in layers_of(env) for base in type(layer).__mro__):
        methods = (name for name, member in vars(base).items() if callable(member) and not isinstance(member, type))
        names = {name for name in methods if not name.startswith("_")}
        (usual if base.__module__.startswith(("gymnasium.", "reverie.", "builtins")) else own).update(names)
    return sorted(own - usual)


def no_such_method(env: Any, name: str) -> InputError:
    """The error for a call that nothing answers."""
    return InputError(f"The environment has no method '{name}'.{suggest(name, own_methods(env))}")
