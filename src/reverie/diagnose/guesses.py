"""The words of `check` for what it can only suspect."""


def about_differences(names: list[str], *, is_compilable: bool) -> str:
    """The warning for attributes that each copy's constructor made differently."""
    return (
        f"Copies of the environment differ in {', '.join(names[:5])}. If that is part of the task, evaluation meets "
        "another task than training, and a seed does not repeat the run. Seed the constructor's generator, or draw "
        f"{'in start() from its rng' if is_compilable else 'in reset() from self.np_random'}."
    )
