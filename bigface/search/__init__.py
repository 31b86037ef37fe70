"""Nearest-neighbor search: similarity metrics, and the flat and approximate indexes."""
