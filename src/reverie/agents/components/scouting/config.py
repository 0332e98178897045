"""The scout's setting."""

from dataclasses import dataclass
from typing import Literal

from reverie.config.fields import Config, setting

ON_A_MACHINE = "hardware or real_time or control_period"
HAS_A_START = f"not has_env or demos or init_from or {ON_A_MACHINE}"


@dataclass(frozen=True, kw_only=True)
class ScoutConfig(Config):
    """The field of every agent that has a `Scout`."""

    scout: Literal["auto", "on", "off"] = setting(
        "auto",
        "Where rewards are rare, a scout plays some episodes to find them. on sends it out whatever the first steps "
        "pay.",
        needs=("has_env", "not hardware", "not real_time", "not control_period"),
        when={HAS_A_START: "off"},
    )
