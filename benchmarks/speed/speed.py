"""Speed beside other libraries, on the same work.

    python3 run.py benchmark speed --cleanrl PATH --cqn PATH --storm PATH    # every row; each PATH is a peer's checkout
    python3 run.py benchmark speed 1 3 --peer-python OTHER_VENV/bin/python
    python3 run.py benchmark speed --release 7a2a75e --no-peers             # beside an earlier commit

Each library has a process of its own, on one pinned core. The libraries take turns, and each figure
is the median of the rounds. The peers are installed apart, into .venv-peers, on first use.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.shared import ONE_THREAD, ROOT, has_gpu, install_peers
from benchmarks.speed.speed_rows import LEAD_OVER_RELEASE, ROWS, Row

HERE = Path(__file__).resolve().parent
OURS = ("reverie", "plain", "eager", "limit", "stock", "release")


def unpack(commit: str) -> Path:
    """That commit's files, kept beside the peers so that its kernels are compiled only once."""
    folder = ROOT / ".venv-peers" / f"reverie-{commit}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def targets_of(name: str, options: argparse.Namespace) -> dict[str, float]:
    """The libraries to compare this row with, and the lead wanted over each."""
    wanted = {peer: lead for peer, lead in ROWS[name].targets.items() if vars(options).get(peer, True)}
    targets = {peer: lead for peer, lead in wanted.items() if peer in OURS or not options.no_peers}
    return targets | ({"release": LEAD_OVER_RELEASE} if options.release else {})


def start(library: str, name: str, options: argparse.Namespace, folder: str) -> subprocess.Popen:
    python = Path(sys.executable) if library in OURS else options.peer_python
    script = "speed_runners.py" if isinstance(ROWS[name], Row) else "speed_updates.py"
    checkout, scripts, names = vars(options).get(library), HERE, os.environ | ONE_THREAD
    if library == "release":
        names["PYTHONPATH"] = os.pathsep.join(map(str, (checkout / "src", ROOT)))
        if not isinstance(ROWS[name], Row):  # single updates are reached through each commit's own insides
            library, scripts = "reverie", next(checkout.glob(f"benchmarks/**/{script}")).parent
            names["PYTHONPATH"] = os.pathsep.join(map(str, (checkout / "src", checkout)))
    return subprocess.Popen(
        [python.absolute(), scripts / script, library, name, str(checkout and checkout.resolve())],
        cwd=folder,
        env=names,
        preexec_fn=lambda: os.sched_setaffinity(0, {options.core}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def answer(process: subprocess.Popen, request: str = "") -> dict[str, Any]:
    if request:
        print(request, file=process.stdin, flush=True)
    other_lines = []
    for line in process.stdout or ():
        if line.startswith('{"'):
            return json.loads(line)
        other_lines.append(line)
    sys.exit(f"{process.args!s} failed:\n{''.join(other_lines)}")


def measure(name: str, libraries: list[str], options: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    """Each round of a whole run is a fresh process. For updates, each library's process waits for its turns."""
    is_run, results = isinstance(ROWS[name], Row), {library: [] for library in libraries}
    with contextlib.ExitStack() as stack:
        processes, facts = {}, {}
        for _, library in itertools.product(range(options.rounds), libraries):
            if is_run or library not in processes:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                launched = time.time()
                processes[library] = stack.enter_context(start(library, name, options, folder))
                facts[library] = answer(processes[library])
                facts[library]["first_step"] = facts[library]["first_step_at"] - launched
            if is_run:
                processes[library].communicate()
            results[library].append(facts[library] | ({} if is_run else answer(processes[library], "time")))
        if options.profile and not is_run:
            print(f"Profile of row {name}: {answer(processes['reverie'], 'profile')['profile']}", file=sys.stderr)
    return results


def compare(name: str, options: argparse.Namespace) -> None:
    row = ROWS[name]
    targets = targets_of(name, options)
    results = measure(name, ["reverie", *targets], options)
    with tempfile.TemporaryDirectory() as folder, start("limit", name, options, folder) as process:
        limit = answer(process)["speed"]

    def median(library: str, figure: str) -> float:
        return statistics.median(result[figure] for result in results[library])

    for library, rounds in results.items():
        speed, speeds = median(library, "speed"), [result["speed"] for result in rounds]
        lead, target = median("reverie", "speed") / speed, targets.get(library)
        if isinstance(row, Row):
            pace = f"{speed:,.0f} steps/s ({min(speeds):,.0f}-{max(speeds):,.0f})"
        else:
            pace = f"{1000 / speed:,.1f} ms ({1000 / max(speeds):,.1f}-{1000 / min(speeds):,.1f})"
        cells = [
            name,
            f"{library} {rounds[0].get('version', '')}".strip(),
            pace,
            f"{lead:.{1 if lead > 1.5 else 2}f}x ({target}x{', **missed**' * (lead < target)})" if target else "",
            f"{speed / limit:.0%}",
            f"{median(library, 'first_step'):.1f}",
            " + ".join(f"{median(library, key):,.0f}" for key in ("peak_mb", "gpu_mb") if key in rounds[0]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"numbers, or any of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument(
        "--profile", action="store_true", help="also list where reverie's single updates spend their time"
    )
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has the peers")
    parser.add_argument(
        "--cleanrl", type=Path, help="a checkout of vwxyzjn/cleanrl; without one, that peer is left out"
    )
    parser.add_argument("--cqn", type=Path, help="a checkout of younggyoseo/CQN; likewise")
    parser.add_argument("--storm", type=Path, help="a checkout of weipu-zhang/STORM; likewise")
    parser.add_argument("--release", type=unpack, metavar="COMMIT", help="also time that commit of reverie")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    options = parser.parse_args()
    if unknown := set(options.rows) - {*ROWS, *(name.partition("-")[0] for name in ROWS)}:
        parser.error(f"no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    names = [name for name in ROWS if not options.rows or {name, name.partition("-")[0]} & set(options.rows)]
    if not options.peer_python and any(targets_of(name, options).keys() - set(OURS) for name in names):
        options.peer_python = install_peers()
    print("| Row | Library | Speed (range) | reverie's lead (target) | Of the limit | First step, s | Peak, MB |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in names:
        if ROWS[name].device == "cuda" and not has_gpu():
            print(f"| {name} | not measured: PyTorch finds no GPU | | | | | |")
        else:
            compare(name, options)


if __name__ == "__main__":
    main()
