"""Stored models: their serialization, and the versioned store that holds them."""
