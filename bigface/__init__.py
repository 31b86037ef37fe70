"""Face recognition by discriminant subspaces, on face sets larger than memory."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so that the command line starts
# without scikit-learn and Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
