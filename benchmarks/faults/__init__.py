"""Does it ever lose a run?"""
