"""Run folders with known curves, for the reports."""

from pathlib import Path

import tomli_w

HOSTILE = "=1+1 <script>document.title='x'</script> $\\frac$ \"é\" \x1b[2J"


def fake_run(name, level, seed=0, done=1.0, **config):
    """Its return rises in a line to `level`, over 100 rows."""
    folder = Path("runs", f"{name}-{seed}")
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(
        tomli_w.dumps({"agent": "ppo", "env": "Toy", "steps": 1000, "seed": seed} | config), "utf-8"
    )
    rows = [f"{10 * row},{level * row / 100},,{row / 10},{-level}\n" for row in range(1, round(100 * done) + 1)]
    (folder / "metrics.csv").write_text("step,episode_return,loss,wall_time,info_cost\n" + "".join(rows))
    return folder
