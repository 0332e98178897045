"""What reverie.compile gains on the updates of CleanRL's DQN, TD3 and SAC.

    python3 run.py benchmark decorated_scripts PATH    # a checkout of vwxyzjn/cleanrl, commit fe8d8a0

Each script runs as it is, and with its update moved into a decorated function. Both get the same three edits for
Gymnasium 1.x, and run with their default networks on one core. The checkout is left alone.
"""

import argparse
import difflib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.shared import ONE_THREAD


class Script(NamedTuple):
    flags: str
    first: str  # the first words of the update, and of the line after it
    after: str
    switches: dict[str, str]  # the update's conditions on the step, which become arguments
    results: str  # what the logging reads
    kept: str = ""  # the variables that it sets only now and then


_ACTOR = {"with_actor": "global_step % args.policy_frequency == 0"}
_LOSSES = "qf1_a_values, qf2_a_values, qf1_loss, qf2_loss, qf_loss"
_PENDULUM = "--env-id Pendulum-v1 --total-timesteps 15000 --learning-starts 1000"
SCRIPTS = {
    "dqn": Script("--total-timesteps 200000", "with torch.no_grad", "# update target", {}, "loss, old_val"),
    "td3_continuous_action": Script(
        _PENDULUM, "with torch.no_grad", "if global_step % 100", _ACTOR, _LOSSES, "actor_loss"
    ),
    "sac_continuous_action": Script(
        _PENDULUM,
        "with torch.no_grad",
        "if global_step % 100",
        _ACTOR | {"with_targets": "global_step % args.target_network_frequency == 0"},
        _LOSSES,
        "actor_loss, alpha_loss, alpha",
    ),
}


def for_gymnasium_1(source: str) -> str:
    source = re.sub(r"(SyncVectorEnv\(\s*\[.*\])", r"\1, autoreset_mode='SameStep'", source)
    source = source.replace('infos["final_observation"]', 'infos["final_obs"]')
    episode = '[{"episode": {key: each[0] for key, each in infos["final_info"]["episode"].items()}}]'
    return source.replace('in infos["final_info"]:', f"in {episode}:")


def decorated(source: str, script: Script) -> str:
    """The function is defined just before the training loop, and called where its lines were."""
    start = source.rindex("\n", 0, source.index(script.first, source.index("rb.sample"))) + 1
    stop = source.rindex("\n", 0, source.index(script.after, start)) + 1
    indent = " " * (source.index(script.first, start) - start)
    body, logging = source[start:stop], ""
    if found := re.search(r" *if global_step % 100 == 0:\n(.+\n)+", body):  # DQN logs in the middle of its update
        body, logging = body.replace(found[0], ""), found[0]
    for name, condition in script.switches.items():
        body = body.replace(condition, name)
    lines = [f"global {script.kept}"] * bool(script.kept) + [textwrap.dedent(body).rstrip(), f"return {script.results}"]
    definition = f"@reverie.compile\ndef update({', '.join(['data', *script.switches])}):\n"
    definition += textwrap.indent("\n".join(lines), "    ") + "\n"
    call = f"{indent}{script.results} = update({', '.join(['data', *script.switches.values()])})\n"
    source = source[:start] + call + logging + source[stop:]
    loop = "    for global_step in range"
    source = source.replace(loop, textwrap.indent(definition, "    ") + loop)
    return source.replace("import torch\n", "import reverie\nimport torch\n", 1)


def lines_written(before: str, after: str) -> int:
    """New or changed lines, without those that only moved."""
    old = {line.strip() for line in before.splitlines()}
    return sum(
        line[2:].strip() not in old for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] == "+"
    )


def run(source: str, flags: str, seed: int, checkout: Path) -> tuple[float, float]:
    """The seconds from launch to exit, and the mean return of the last ten episodes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(source)
        names = os.environ | ONE_THREAD | {"PYTHONPATH": str(checkout.resolve())}
        started = time.perf_counter()
        words = [sys.executable, "script.py", *flags.split(), "--seed", str(seed)]
        done = subprocess.run(words, cwd=folder, env=names, capture_output=True, text=True)
    if done.returncode or "plain PyTorch" in done.stderr:
        sys.exit(done.stderr)
    returns = [float(each) for each in re.findall(r"episodic_return=(\S+)", done.stdout)]
    return time.perf_counter() - started, statistics.fmean(returns[-10:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "tyro"], check=True)
    print("| Script | Lines written | Plain, s | Decorated, s | Gain | Returns, plain | Decorated |\n|" + "---|" * 7)
    for name, script in SCRIPTS.items():
        plain = for_gymnasium_1((options.checkout / f"cleanrl/{name}.py").read_text())
        sources = plain, decorated(plain, script)
        runs = [[run(source, script.flags, seed, options.checkout) for source in sources] for seed in options.seeds]
        slow, fast = (statistics.median(pair[way][0] for pair in runs) for way in (0, 1))
        returns = " | ".join(", ".join(f"{pair[way][1]:.0f}" for pair in runs) for way in (0, 1))
        print(
            f"| {name} | {lines_written(*sources)} | {slow:.0f} | {fast:.0f} | {slow / fast:.1f}x | {returns} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
