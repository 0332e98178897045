"""Sustained exploration, for a run that meets no rewards."""
