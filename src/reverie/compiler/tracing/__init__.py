"""Learns what one call of a function does and what it reads, and leaves no mark."""
