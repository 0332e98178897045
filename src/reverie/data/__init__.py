"""Demonstrations on disk: Minari datasets and robomimic files."""
