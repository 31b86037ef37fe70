"""Subspace methods as scikit-learn transformers. Each module holds one method or family, with its mathematics."""
