"""The ways in which a run takes its steps: as fast as it can, on one machine, or beside its learning."""
