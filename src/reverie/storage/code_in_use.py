"""Finds the user's files that a run trains with: those that it names, and all that they import."""

import contextlib

from reverie.core.errors import InputError
from reverie.core.plugins import LOADED
from reverie.core.readings import Digests, keep
from reverie.core.user_code import UNNAMED, digests_of
from reverie.envs.source import find_env, find_wrappers
from reverie.nn.custom import FACTORIES
from reverie.storage.plan import Plan


def code_in_use(plan: Plan) -> Digests:
    """The digests of those files, as this process has loaded them."""
    run = plan.run
    wrappers = run.wrappers + run.train_wrappers
    things = [plan.kind.agent_class(), plan.kind.policy_class(), FACTORIES.get(getattr(plan.agent, "encoder", ""))]
    for name in filter(None, (plan.env_name, run.eval_env)):
        with contextlib.suppress(InputError):  # there is no environment, or it is one that is never made
            source = find_env(name)
            things.append(source.spec.entry_point if source.spec else source.factory)
    with contextlib.suppress(InputError):
        things += [wrapper for wrapper in find_wrappers(wrappers) if callable(wrapper)]
    names = [plan.kind.name, plan.env_name, run.eval_env, *wrappers]
    places = [name.rpartition(":")[0] for name in names if ":" in name and not name.startswith(UNNAMED)]
    files: Digests = {}
    for thing in filter(None, things):
        files |= keep(thing.partition(":")[0] if isinstance(thing, str) else getattr(thing, "__module__", ""))
    for where in (*LOADED, *places):
        files |= digests_of(where)
    return dict(sorted(files.items()))
