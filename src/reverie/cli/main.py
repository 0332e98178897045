"""Picks the command, and turns whatever goes wrong into one message and an exit status."""

import sys
import traceback
from collections.abc import Sequence

import reverie
from reverie.cli.commands import COMMANDS
from reverie.core.errors import InputError, ReverieError, describe, suggest
from reverie.core.signals import report_crashes


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    debug = "--debug" in words
    report_crashes()
    try:
        _dispatch(_load_plugins([word for word in words if word != "--debug"]))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if debug:
            traceback.print_exc()
        known = isinstance(error, ReverieError)
        message = str(error) if known else f"Unexpected {describe(error)}. Add --debug to see where."
        print(f"Error: {message}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _load_plugins(words: list[str]) -> list[str]:
    """Before any other flag is read, as a plugin may add an agent. Returns the other words."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--plugin=") else [word])]
    while "--plugin" in words[:-1]:
        from reverie.core.plugins import load_plugin

        place = words.index("--plugin")
        load_plugin(words[place + 1])
        del words[place : place + 2]
    return words


def _dispatch(words: list[str]) -> None:
    if not words:
        raise InputError(f"Name a command.\n\n{_overview()}")
    if words[0] in ("-h", "--help", "help"):
        print(_overview())
    elif words[0] == "--version":
        print(f"reverie {reverie.__version__}")
    elif words[0] in COMMANDS:
        COMMANDS[words[0]](words[1:])
    else:
        raise InputError(f"Unknown command '{words[0]}'.{suggest(words[0], COMMANDS)} See: reverie --help")


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{command.__doc__}" for name, command in COMMANDS.items())
    return (
        f"usage: reverie COMMAND [flags]\n\n{reverie.__doc__}\n\n{commands}\n\n"
        "Start with: reverie train ppo CartPole-v1\nFor a command's flags: reverie COMMAND --help"
    )
