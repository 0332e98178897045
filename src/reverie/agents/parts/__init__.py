"""Extras that an agent is handed: a phase before its first step, and reward models."""
