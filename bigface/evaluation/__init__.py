"""Accuracy evaluation: protocols, metrics and plots."""
