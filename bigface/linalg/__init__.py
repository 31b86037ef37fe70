"""Arithmetic on arrays in memory: block products, mergeable accumulators and small factorizations.

Docstrings write n for the number of rows, d for features and c for classes, and St, Sb and Sw for the total,
between-class and within-class scatter matrices. An apostrophe is a transpose.
"""
