"""Many short runs: what a sweep adds to each (row 19), and a hundred seeds against Rejax (row 20).

    python3 run.py benchmark many_seeds
    python3 run.py benchmark many_seeds 20 --seeds 10 --peer-python OTHER_VENV/bin/python

Row 19 trains PPO on CartPole-v1 for 20,000 steps, on one pinned core. The sweep is the whole command, from its launch.
The same runs in one process are timed from its launch too, and also alone, after a first run has warmed it.

Row 20 is on two pinned cores, from launch, with reverie's kernels on disk. Each library has CartPole in its own
compiled form, and the same networks, rollouts, updates and limit of steps. A seed is solved once 10 greedy episodes
have a mean return of 475, and both evaluate equally often. reverie stops each run there. Rejax maps its training over
the seeds, so it stops when all are solved. Its compilation is within its time, and is also given apart. It is run
twice: cold, which is what the target is set against, and then with JAX's compilation cache on disk, as reverie's is.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

from benchmarks.shared import ONE_THREAD, ROOT

SHORT = {"agent": "ppo", "env": "CartPole-v1", "steps": 20_000, "threads": 1}
COMPILED_CARTPOLE = f"{ROOT / 'examples/compiled_cartpole.py'}:CartPole"
SOLVED, EPISODES = 475, 10
# The quickest for reverie of four that were tried on seeds 1001 to 1008.
RECIPE: dict[str, Any] = {
    **{"steps": 102_400, "eval_every": 5120, "num_envs": 16, "n_steps": 64, "batch_size": 128, "n_epochs": 4},
    **{"learning_rate": 2e-3, "lr_schedule": "linear", "gamma": 0.98, "gae_lambda": 0.95, "clip_range": 0.2},
    **{"ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5, "normalize_observations": False},
    **{"hidden_sizes": [64, 64], "activation": "tanh"},
}
REJAX_PACKAGES = ("rejax==0.1.3", "gymnax==0.0.9")  # a later one's step returns more than Rejax takes


def in_one_process(seeds: list[int]) -> dict[str, float]:
    import reverie

    started = time.monotonic()
    reverie.train(**SHORT, seed=0, quiet=True)
    warm, warm_cpu = time.monotonic(), time.process_time()
    for seed in seeds:
        reverie.train(**SHORT, seed=seed, quiet=True)
    return {"wall": time.monotonic() - warm, "cpu": time.process_time() - warm_cpu, "first": warm - started}


def with_rejax(seeds: list[int], recipe: dict[str, Any]) -> dict[str, Any]:
    """Its seeds are shared among JAX's devices. Each is a core, or one has them all."""
    import jax
    import numpy as np
    import optax
    from rejax import PPO
    from rejax.evaluate import evaluate

    class Unclipped(PPO):
        """Rejax always clips the values' change, which reverie does not. With that, few of its seeds are solved."""

        def update_critic(self, state: Any, batch: Any) -> Any:
            def loss(weights: Any) -> Any:
                return self.vf_coef * ((self.critic.apply(weights, batch.trajectories.obs) - batch.targets) ** 2).mean()

            return state.replace(
                critic_ts=state.critic_ts.apply_gradients(grads=jax.grad(loss)(state.critic_ts.params))
            )

    rollout = recipe["num_envs"] * recipe["n_steps"]
    updates = recipe["steps"] * recipe["n_epochs"] // recipe["batch_size"]
    agent = Unclipped.create(
        env="CartPole-v1",
        agent_kwargs={"activation": recipe["activation"], "hidden_layer_sizes": recipe["hidden_sizes"]},
        total_timesteps=recipe["eval_every"],
        eval_freq=recipe["eval_every"],
        skip_initial_evaluation=True,
        num_steps=recipe["n_steps"],
        num_minibatches=rollout // recipe["batch_size"],
        num_epochs=recipe["n_epochs"],
        learning_rate=optax.linear_schedule(recipe["learning_rate"], 0, updates),
        clip_eps=recipe["clip_range"],
        **{name: recipe[name] for name in ("num_envs", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")},
    )

    def greedy_return(agent: Any, state: Any, key: Any) -> Any:
        def act(observation: Any, _: Any) -> Any:
            return agent.actor.apply(state.actor_ts.params, observation[None], method="_action_dist").mode()[0]

        return evaluate(act, key, agent.env, agent.env_params, EPISODES, 500)[1].mean()

    agent = agent.replace(eval_callback=greedy_return)
    keys = jax.vmap(jax.random.PRNGKey)(jax.numpy.array(seeds))
    spread: Any = jax.jit
    if jax.device_count() > 1:
        keys, spread = keys.reshape(jax.device_count(), -1, 2), jax.pmap
    started = time.monotonic()
    states = spread(jax.vmap(agent.init_state))(keys)
    train = spread(jax.vmap(lambda state: agent.train(train_state=state))).lower(states).compile()
    compiling = time.monotonic() - started
    returns = np.zeros(len(seeds))
    for _ in range(recipe["steps"] // recipe["eval_every"]):
        states, latest = train(states)
        returns = np.where(returns >= SOLVED, returns, np.ravel(latest))
        if returns.min() >= SOLVED:
            break
    return {"returns": returns.tolist(), "compiling": compiling}


def timed(words: list[Any], folder: str, variables: dict[str, str]) -> tuple[float, float, str]:
    """The wall and CPU seconds of a process and all that it starts, and its last line."""
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    started, before = time.monotonic(), sum(os.times()[2:4])
    done = subprocess.run(words, cwd=folder, env=variables, check=True, stdout=subprocess.PIPE, text=True)
    return time.monotonic() - started, sum(os.times()[2:4]) - before, done.stdout.splitlines()[-1]


def called(python: Any, function: str, *arguments: Any, variables: dict[str, str]) -> tuple[float, float, Any]:
    """`timed`, for a function of this file."""
    program = f"import json; from {__spec__.name} import {function}; print(json.dumps({function}(*{arguments})))"
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu, line = timed([python, "-c", program], folder, variables)
    return wall, cpu, json.loads(line)


def sweep(settings: dict[str, Any], seeds: list[int], jobs: int) -> tuple[float, float, list[float]]:
    """The wall and CPU seconds of the command, and each run's last evaluation."""
    import tomli_w

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "seeds.toml").write_text(tomli_w.dumps(settings | {"out": "out", "grid": {"seed": seeds}}))
        wall, cpu, _ = timed([sys.executable, "-m", "reverie", "sweep", "seeds.toml", f"--jobs={jobs}"], folder, {})
        tables = [Path(folder, f"out/seed={seed}/evaluations.csv").read_text().splitlines() for seed in seeds]
    return wall, cpu, [float([*csv.DictReader(lines)][-1]["mean_return"]) for lines in tables]


def row_19(seeds: list[int], repeats: int) -> None:
    sweep(SHORT | {"steps": 10_000}, [0], 1)  # compiles, if this is the first time
    print("| Sweep, s | One process, s | Once warm, s | More for each | Than once warm | The same in CPU s | Return |")
    print("|---|---|---|---|---|---|---|")
    for _ in range(repeats):
        wall, cpu, returns = sweep(SHORT, seeds, 1)
        whole, _, warm = called(sys.executable, "in_one_process", seeds, variables=ONE_THREAD)
        whole -= warm["wall"] / len(seeds)  # it made one run more
        more = [(wall - whole), (wall - warm["wall"]), (cpu - warm["cpu"])]
        cells = [f"{each:.1f}" for each in (wall, whole, warm["wall"])] + [f"{each / len(seeds):.2f}" for each in more]
        print(f"| {' | '.join(cells)} | {statistics.fmean(returns):.0f} |", flush=True)


def row_20(seeds: list[int], env: str, recipe: dict[str, Any], peer: Path | None) -> None:
    def show(name: str, wall: float, cpu: float, returns: list[float]) -> None:
        solved = f"{sum(each >= SOLVED for each in returns)} of {len(returns)}"
        print(f"| {name} | {wall:.1f} | {cpu:.1f} | {solved} | {statistics.fmean(returns):.0f} |", flush=True)

    settings = {"agent": "ppo", "env": env, **recipe, "stop_at_return": SOLVED, "eval_episodes": EPISODES}
    sweep(settings, [0], 1)  # compiles, if this is the first time
    print("| Library | From launch, s | CPU s | Solved | Mean return |\n|---|---|---|---|---|")
    show("reverie", *sweep(settings, seeds, 2))
    for devices in (1, 2)[: 2 - len(seeds) % 2] if peer else ():
        variables = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}", "JAX_PLATFORMS": "cpu"}
        with tempfile.TemporaryDirectory() as cache:
            variables |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            for how in ("cold", "cached"):
                wall, cpu, result = called(peer, "with_rejax", seeds, recipe, variables=variables)
                name = f"Rejax on {devices} JAX devices, {how}, compiling for {result['compiling']:.0f} s"
                show(name, wall, cpu, result["returns"])


def install_rejax() -> Path:
    """Apart from the other peers, whose JAX it need not share."""
    folder = ROOT / ".venv-rejax"
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", *REJAX_PACKAGES], check=True)
        done.touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[19, 20], help="19, 20 or both")
    parser.add_argument("--seeds", type=int, help="how many; by default 20 for row 19, and 100 for row 20")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="of row 19")
    parser.add_argument("--env", default=COMPILED_CARTPOLE, help="reverie's environment in row 20")
    parser.add_argument("--recipe", type=json.loads, default={}, help="changes to row 20's settings, as JSON")
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has rejax and gymnax")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.rows) - {19, 20}:
        parser.error(f"there is no row {min(unknown)} here")
    cores = sorted(os.sched_getaffinity(0))
    for row in options.rows:
        seeds = [options.first_seed + each for each in range(options.seeds or {19: 20, 20: 100}[row])]
        os.sched_setaffinity(0, cores[-1:] if row == 19 else cores[-2:])
        if row == 19:
            row_19(seeds, options.repeats)
        else:
            peer = None if options.no_peer else (options.peer_python or install_rejax()).absolute()
            row_20(seeds, options.env, RECIPE | options.recipe, peer)


if __name__ == "__main__":
    main()
