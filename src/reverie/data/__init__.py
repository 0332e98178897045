"""Demonstrations: reading them in each format, fitting them to an environment, and writing them."""
