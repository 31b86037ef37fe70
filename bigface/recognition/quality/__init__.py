"""Excluding blurred, noisy and heavily compressed faces from the gallery."""
