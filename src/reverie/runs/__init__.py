"""A run on disk: its plan, folder, logs, checkpoints and policy files."""
