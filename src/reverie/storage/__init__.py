"""The file formats: atomic writes, config files, checkpoints and policies."""
