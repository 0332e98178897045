"""When does torch.compile pay back? Times updates with and without it, in turn, and a cold compilation."""

import argparse
import os
import statistics
import tempfile

from benchmarks.speed.speed_updates import GPU_WARM_UP, seconds
from benchmarks.speed.updates import ready_update
from reverie.distributed.process import fixed_arithmetic

ROUNDS = 20
CARTPOLE = "dm_control/cartpole-swingup-v0"
WORK = {
    "cpu": [
        ("cqn", CARTPOLE, {"preset": "image", "env_args": {"cameras": [0]}}),
    ],
    "cuda": [
        ("cqn", "dm_control/walker-walk-v0", {"preset": "control"}),
        ("storm", "ALE/Boxing-v5", {"preset": "atari-100k"}),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORK, default="cpu")
    device = parser.parse_args().device
    print("| Update | Without, ms | With, ms | Compiling, s | Updates to pay back |\n|---|---|---|---|---|")
    with fixed_arithmetic(1), tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name, env, settings in WORK[device]:
            updates = [
                ready_update(name, env, settings | {"torch_compile": choice}, device)[1] for choice in (False, True)
            ]
            first = [GPU_WARM_UP * seconds(update, GPU_WARM_UP, device) for update in updates]
            rounds = [[seconds(update, 1, device) for update in updates] for _ in range(ROUNDS)]
            (plain, fused), compiling = map(statistics.median, zip(*rounds, strict=True)), first[1] - first[0]
            payback = f"{compiling / (plain - fused):,.0f}" if fused < plain else "never"
            times = f"{1000 * plain:.1f} | {1000 * fused:.1f} | {compiling:.0f}"
            print(f"| {name}, `{settings['preset']}` | {times} | {payback} |", flush=True)


if __name__ == "__main__":
    main()
