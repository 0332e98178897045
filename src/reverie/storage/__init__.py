"""A run on disk: its folder, checkpoints, logs and policy files, and every migration."""
