"""What tells a user about their environment: `check`, and every warning that rests on a guess."""
