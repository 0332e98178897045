"""Makes, resets and steps every id of every family, as training would."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from reverie.core.errors import describe
from reverie.envs.families.known import FAMILIES, family_of
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env

STEPS = 3


def step_in_reverie(env_id: str) -> None:
    with EnvPool(find_env(env_id), 1) as pool:
        pool.reset(0)
        for step in range(STEPS):
            pool.step(pool.action_layout.random(np.random.default_rng(step), 1, None))
            pool.reset_finished()


def step_in_gymnasium(env_id: str) -> None:
    with gym.make(env_id) as env:
        env.reset(seed=0)
        env.step(env.action_space.sample())


def problem_with(step: Callable[[str], None], env_id: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            step(env_id)
    except Exception as error:
        return describe(error).splitlines()[0][:200]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=[family.name for family in FAMILIES])
    options = parser.parse_args()
    failures = {}
    not_ours = []
    print("| Family | Ids | Step | Fail in plain Gymnasium too |\n|---|---|---|---|")
    for family in (each for each in FAMILIES if not options.families or each.name in options.families):
        family.load(family.name)
        ids = [spec.id for spec in gym.registry.values() if family_of(spec) is family]
        failed = {env_id: problem for env_id in ids if (problem := problem_with(step_in_reverie, env_id))}
        broken = [env_id for env_id in failed if problem_with(step_in_gymnasium, env_id)]
        failures |= failed if ids else {family.name: "it has no ids"}
        not_ours += broken
        print(f"| {family.name} | {len(ids)} | {len(ids) - len(failed)} | {len(broken)} |", flush=True)
    for env_id, problem in failures.items():
        print(f"{env_id}: {problem}")
    sys.exit(bool(failures.keys() - not_ours))


if __name__ == "__main__":
    main()
