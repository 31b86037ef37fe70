"""Benchmarks of bigface against peer libraries. Run ``python -m benchmarks --help``."""
