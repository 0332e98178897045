"""The numba code that plays a table. It is compiled once, for every model."""
