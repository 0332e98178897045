"""The life of a run: its session, the trainer, and the step-by-step learner."""
