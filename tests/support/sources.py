"""Converters of one array to every input type that an estimator accepts."""

import dask.array as da
import numpy as np
import zarr
from scipy import sparse

import bigface as bf


def _to_zarr(X, store, **layout):
    return zarr.create_array(store, data=X, **layout)


def _to_appended_face_set(X, y, directory):
    faces = bf.FaceSet.from_arrays(X[:1], y[:1], directory / "faces")
    for row_indices in np.array_split(np.arange(1, len(X)), 3):
        faces.append(X[row_indices], y[row_indices])
    return faces


def _to_reordered_face_set(X, y, directory):
    order = np.random.default_rng(0).permutation(len(X))
    return bf.FaceSet.from_arrays(X[order], y[order], directory / "faces")[np.argsort(order)]


def _to_irregular_dask(X, _y, _directory):
    return da.from_array(X, chunks=((1, 0, 7, len(X) - 11, 3), 13))


def _to_unknown_length_dask(X, _y, _directory):
    array = da.from_array(X, chunks=(40, -1))
    return array[array[:, 0] >= 0]


SOURCES = {
    "numpy": lambda X, y, directory: X,
    "fortran float32": lambda X, y, directory: np.asfortranarray(X, np.float32),
    "float64": lambda X, y, directory: X.astype(float),
    "sparse": lambda X, y, directory: sparse.coo_matrix(X),
    "zarr in rows": lambda X, y, directory: _to_zarr(X, directory / "z", chunks=(7, X.shape[1])),
    "zarr in columns": lambda X, y, directory: _to_zarr(X, directory / "z", chunks=(len(X), 9)),
    "zarr in shards": lambda X, y, directory: _to_zarr(X, directory / "z", chunks=(8, 16), shards=(32, 32)),
    "zarr in memory": lambda X, y, directory: _to_zarr(X, {}, chunks=(50, 50)),
    "dask": _to_irregular_dask,
    "dask of sparse": lambda X, y, directory: da.from_array(X, chunks=(25, -1)).map_blocks(sparse.csr_array),
    "dask of unknown length": _to_unknown_length_dask,
    "face set": _to_appended_face_set,
    "reordered face set": _to_reordered_face_set,
    "sparse face set": lambda X, y, directory: bf.FaceSet.from_arrays(sparse.csr_array(X), y, directory / "faces"),
}
