"""Lazy matrices, the memory budget, and passes over rows on threads or Dask. All Dask graph code is here."""
