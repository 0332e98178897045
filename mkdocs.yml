site_name: reverie
strict: true
use_directory_urls: false # so that the pages can be opened as files
theme: readthedocs
hooks:
  - docs/_build/hooks.py
exclude_docs: _build/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Start:
      - tutorial.md
      - install.md
      - from-sb3.md
  - Runs:
      - guide.md
      - configuring.md
      - recipes.md
      - resuming.md
      - scaling.md
      - faults.md
  - Agents:
      - ppo.md
      - rainbow.md
      - sac.md
      - cqn.md
      - flow.md
      - storm.md
      - rare-rewards.md
      - extending.md
      - own-agent.md
      - compile.md
      - online.md
  - Environments and robots:
      - environments.md
      - compiled-envs.md
      - demonstrations.md
      - offline.md
      - hardware.md
      - export.md
  - Results:
      - experiments.md
      - papers.md
      - benchmarks.md
  - Reference:
      - reference.md
      - settings.md
      - formats.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
