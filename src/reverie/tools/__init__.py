"""Sweeps, reports, export and videos. They read run folders, or call a runner."""
