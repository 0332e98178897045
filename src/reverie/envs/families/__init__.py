"""The families of environments that need an adapter or an extra: Atari, MuJoCo, robots and others."""
