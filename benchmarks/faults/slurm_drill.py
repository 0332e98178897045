"""Runs a sweep on a real one-node Slurm, pre-empts a job, and compares the runs with the local engine's.

    sudo python3 run.py benchmark slurm_drill    # needs Debian's slurmctld, slurmd, slurm-client and munge

The cluster listens on loopback only, keeps everything in a temporary folder, and is stopped at the end.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.shared import free_port

SWEEP = """
agent = "ppo"
env = "CartPole-v1"
steps = 400_000
checkpoint_every = 0
[grid]
seed = [1, 2]
[slurm]
partition = "low"
"""
CONFIG = """
ClusterName=drill
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=20 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
"""


def output_of(*words: str) -> str:
    return subprocess.run(words, capture_output=True, text=True).stdout


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.5)


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[None]:
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(host).startswith("127."):
        sys.exit("Slurm listens where the host name points, and here that is not loopback. Map it to 127.0.0.1 first.")
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()]))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        for words in (
            ["munged", "-F", "--force", f"--socket={folder}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            log = stack.enter_context((folder / f"{words[0]}.log").open("wb"))
            stack.callback(stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log)).terminate)
            time.sleep(1)
        stack.callback(output_of, "scancel", "--me")
        wait_until(f"the node; see the logs in {folder}", lambda: "idle" in output_of("sinfo", "-h"))
        yield


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="slurm-drill-"))
    os.chdir(folder)
    Path("sweep.toml").write_text(SWEEP)
    command, metrics = (
        [sys.executable, "-m", "reverie", "sweep", "sweep.toml", "--out"],
        Path("slurm/seed=1/metrics.csv"),
    )
    with cluster(folder), subprocess.Popen([*command, "slurm", "--engine", "slurm"]) as sweep:
        wait_until("the first run", lambda: metrics.exists() and metrics.read_text().count("\n") > 20)
        subprocess.run(["sbatch", "--partition", "high", "--wait", "--wrap", "true"], check=True)
        for job in output_of("squeue", "-h", "--array", "-o", "%i").split():  # a requeued job would wait two minutes
            output_of("scontrol", "update", f"jobid={job}", "StartTime=now")
    subprocess.run([*command, "local", "--quiet", "--jobs", "1"], check=True)
    log = Path("slurm/.sweep/seed=1.log").read_text().splitlines()
    resumed = [line for line in log if line.startswith("Resuming from step") and not line.endswith(" 0")]
    same = [
        Path("slurm", run, "policy.safetensors").read_bytes() == Path("local", run, "policy.safetensors").read_bytes()
        for run in ("seed=1", "seed=2")
    ]
    print(f"Pre-empted run: {resumed}. Same policies as the local engine: {same}. Everything is in {folder}")
    sys.exit(bool(sweep.returncode) or not (resumed and all(same)))


if __name__ == "__main__":
    main()
