"""Makes, resets and steps every id of every family, as training would."""

import argparse
import sys
import warnings

import gymnasium as gym
import numpy as np

from reverie.envs.families.known import FAMILIES, family_of
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env

STEPS = 3


def problem_with(env_id: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"), EnvPool(find_env(env_id), 1) as pool:
            pool.reset(0)
            for step in range(STEPS):
                pool.step(pool.action_layout.random(np.random.default_rng(step), 1, None))
                pool.reset_finished()
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=[family.name for family in FAMILIES])
    parser.add_argument("--most", type=int, help="only so many ids of each")
    options = parser.parse_args()
    failures = {}
    print("| Family | Ids | Step |\n|---|---|---|")
    for family in (each for each in FAMILIES if not options.families or each.name in options.families):
        family.load(family.name)
        ids = [spec.id for spec in gym.registry.values() if family_of(spec) is family][: options.most]
        failed = {env_id: problem for env_id in ids if (problem := problem_with(env_id))}
        failures |= failed if ids else {family.name: "it has no ids"}
        print(f"| {family.name} | {len(ids)} | {len(ids) - len(failed)} |", flush=True)
    for env_id, problem in failures.items():
        print(f"{env_id}: {problem}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
