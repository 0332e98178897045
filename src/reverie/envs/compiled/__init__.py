"""Environments that are written as one plain class, and run as machine code."""
