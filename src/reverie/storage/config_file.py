"""Reads TOML settings however they were saved: UTF-8 or UTF-16, any line ends, any spelling of keys."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.core.errors import InputError

CONFIG_NAME = "config.toml"
MAX_BYTES = 1_000_000
_SINGULAR_FLAGS = ("env_arg", "eval_env_arg", "demo_key", "observation_key", "wrapper", "train_wrapper")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NO_BREAK_PADDING = re.compile("^\xa0+|\xa0(?==)|(?<==)\xa0|\xa0$", re.MULTILINE)


def read_config_file(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, with its top-level keys spelled as fields are."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is too large for a config file: the limit is {MAX_BYTES:,} bytes.")
    try:
        # Settings pasted from a web page have no-break spaces around their equals signs and as indents.
        values = tomllib.loads(_NO_BREAK_PADDING.sub(" ", decode_text(data)))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write one setting a line, as in gamma = 0.9 or steps = "100k".'
        ) from error
    return with_plain_keys(values, f" in {path}")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or Windows-1252 text, and turns every line end into a newline."""
    return data.decode(encoding_of(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    """The likeliest of those encodings."""
    if data.isascii() and b"\0" not in data:  # as most are, and chardet takes a tenth of a second to load
        return "utf-8"
    import chardet

    return chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"] or "utf-8"


def with_plain_keys(values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Spells keys as fields are: `Num-Envs` becomes `num_envs`, and `env-arg` becomes `env_args`."""
    plain = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        name = f"{name}s" if name in _SINGULAR_FLAGS else name
        if name in plain:
            raise InputError(f"{name} is given twice{where}. Remove one.")
        plain[name] = value
    return plain
