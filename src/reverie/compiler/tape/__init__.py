"""The CPU back end: a traced function becomes a table of instructions, which precompiled kernels play."""
