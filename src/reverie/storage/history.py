"""The settings that a run has trained with, which `run.json` keeps so that an edit cannot rewrite the past."""

import json
from typing import Any

from reverie.config.fields import fields_of
from reverie.core.user_code import is_same_code, short_name
from reverie.storage.config import RESUME_FIELDS, RUN_FIELDS
from reverie.storage.plan import Plan

Settings = dict[str, Any]


def settings_of(plan: Plan) -> Settings:
    """Every setting as JSON holds it, those with no value included."""
    settings = plan.to_dict()
    settings |= dict.fromkeys(sorted((RUN_FIELDS | fields_of(type(plan.agent))).keys() - settings.keys()))
    return json.loads(json.dumps(settings, default=str))


def changes_between(before: Settings, after: Settings) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that both have, and that differs."""
    return {
        name: (before[name], value)
        for name, value in after.items()
        if name in before and before[name] != value and repr(before[name]) != repr(value)  # NaN is not itself
    }


def forbidden_changes(before: Settings, after: Settings) -> dict[str, tuple[Any, Any]]:
    """The changes that a resume may not make. Code that has only moved is no change."""
    changes = changes_between(before, after)
    if "agent" in changes and len({short_name(str(name)) for name in changes["agent"]}) == 1:
        del changes["agent"]
    if "env" in changes and is_same_code(*map(str, changes["env"])):
        del changes["env"]
    return {name: change for name, change in changes.items() if name not in RESUME_FIELDS}
