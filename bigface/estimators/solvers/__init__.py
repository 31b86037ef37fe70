"""Solvers, which reduce a labeled matrix to a problem that fits in memory, with estimates of their cost."""
