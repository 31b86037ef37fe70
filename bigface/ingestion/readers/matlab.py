"""MATLAB files. MATLAB stores pixels as doubles, flattens images in column-major order, and may put samples last."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.ingestion.readers import hdf5
from bigface.ingestion.readers.array_dataset import ArrayDataset, ArrayReadOptions
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.roles import Field, assign_variable_roles, get_dtype_kind
from bigface.linalg.blocks import Array, is_sparse
from bigface.storage.addresses import Location
from bigface.storage.segments import READ_BYTES


class MatlabReader(ArrayReader):
    """Loads a file of version 7 or earlier into memory, and reads one of version 7.3 lazily."""

    description = "a .mat file"
    suffixes = (".mat",)

    def read_shard(self, shard: Location) -> ArrayDataset:
        from scipy.io import loadmat
        from scipy.io.matlab import matfile_version

        with shard.parent.open(shard.name) as stream:
            if matfile_version(stream)[0] < 2:
                variables = {name: value for name, value in loadmat(stream, spmatrix=False).items() if name[0] != "_"}
                return _build_dataset(self.options, variables)
        with hdf5.open_hdf5(shard) as root:  # Version 7.3 is HDF5, with the axes of each array reversed.
            variables = {name: root[name] for name in root if name[0] != "#" and _is_hard_link(root, name)}
            return _build_dataset(self.options, variables)


def _is_hard_link(group: Any, name: str) -> bool:
    """Return whether ``name`` is stored in ``group`` itself. Other links can point to other files."""
    return type(group.get(name, getlink=True)).__name__ == "HardLink"


def _build_dataset(options: ArrayReadOptions, variables: dict[str, Any]) -> ArrayDataset:
    """Select the samples, labels and file names among ``variables``, which are SciPy's arrays or HDF5 nodes."""
    location = options.location
    roles = assign_variable_roles(options, [_describe_variable(name, value) for name, value in variables.items()])
    labels = _read_vector(location, variables[roles.labels]) if roles.labels else None
    columns = {"file": _read_vector(location, variables[roles.files])} if roles.files else {}
    vector_lengths = (len(values) for values in (labels, *columns.values()) if values is not None)
    row_count = next(vector_lengths, options.row_count)
    samples = variables[roles.samples]
    if hasattr(samples, "attrs") and "MATLAB_sparse" in samples.attrs:
        samples = _load_sparse_matrix(location, samples)
    if is_sparse(samples):
        sample_axis = _infer_axis_order(samples.shape, row_count, options.feature_count)[0]
        return ArrayDataset(as_lazy_matrix(samples if sample_axis == 0 else samples.T), labels, columns)
    if isinstance(samples, np.ndarray):
        axes = _infer_axis_order(samples.shape, row_count, options.feature_count)
        matrix = as_lazy_matrix(samples.transpose(axes))
    else:
        axes = _infer_axis_order(samples.shape[::-1], row_count, options.feature_count)
        matrix = hdf5.to_lazy_matrix(location, samples, tuple(samples.ndim - 1 - axis for axis in axes))
    return ArrayDataset(_convert_image_rows(matrix, options), labels, columns)


def _describe_variable(name: str, variable: Any) -> Field:
    """Return the shape, in MATLAB's order of axes, and the kind of an array or an HDF5 node."""
    if not hasattr(variable, "attrs"):
        return Field(name, np.shape(variable), get_dtype_kind(variable.dtype.kind))
    if "MATLAB_sparse" in variable.attrs:
        return Field(name, (int(variable.attrs["MATLAB_sparse"]), len(variable.get("jc", [0])) - 1), "float")
    if not hasattr(variable, "dtype"):
        return Field(name, (), "other")
    is_text = variable.attrs.get("MATLAB_class") == b"char"
    return Field(name, variable.shape[::-1], "text" if is_text else get_dtype_kind(variable.dtype.kind))


def _infer_axis_order(shape: tuple[int, ...], row_count: int | None, feature_count: int | None) -> tuple[int, ...]:
    """Return the permutation of axes that puts the samples first, from ``row_count`` or else ``feature_count``."""
    if len(shape) > 2 and shape[0] == shape[-1] == row_count:
        raise InputError(f"In an array of shape {shape} the images could come first or last. Save one image per row.")
    if row_count:
        has_samples_last = shape[0] != row_count and shape[-1] == row_count
    else:
        has_samples_last = math.prod(shape[1:]) != feature_count and math.prod(shape[:-1]) == feature_count
    axes = tuple(range(len(shape)))
    return axes[-1:] + axes[:-1] if has_samples_last else axes


def _convert_image_rows(matrix: LazyMatrix, options: ArrayReadOptions) -> LazyMatrix:
    """Cast pixel values to uint8, and reshape flat rows to row-major images of ``options.size``, or else squares."""
    feature_count = matrix.feature_count
    if _has_pixel_values(matrix):
        pixels = matrix.map_blocks(partial(np.asarray, dtype=np.uint8), feature_count, np.uint8)
        matrix = replace(pixels, shape=matrix.shape)
    if len(matrix.shape) > 1:
        return matrix
    side_length = math.isqrt(feature_count)
    if options.size and math.prod(options.size) == feature_count:
        size = options.size
    elif matrix.is_dense_uint8 and side_length**2 == feature_count:
        size = (side_length, side_length)
    else:
        return matrix
    images = matrix.map_blocks(partial(_to_row_major, size), feature_count, matrix.dtype)
    return replace(images, shape=size[::-1])


def _to_row_major(size: tuple[int, int], block: Array) -> Array:
    """Reorder each row of ``block``, an image of ``size`` (width, height) that was flattened in column-major order."""
    return block.reshape(-1, *size).transpose(0, 2, 1).reshape(block.shape)


def _has_pixel_values(matrix: LazyMatrix) -> bool:
    """Return whether all values are integers in 0..255, and some exceed 1. Embeddings fail in the first block."""
    (source,) = matrix.sources
    max_value = 0
    for row_slice in source.iter_read_slices(READ_BYTES):
        block = source.make_loader(row_slice)()
        max_value = max(max_value, block.max())
        if not (block.min() >= 0 and max_value <= 255 and np.all(block % 1 == 0)):
            return False
    return max_value > 1


def _read_vector(location: Location, variable: Any) -> Array:
    """Return a numeric vector, a cell array or a character matrix as a flat array."""
    values = variable if isinstance(variable, np.ndarray) else _load_hdf5_variable(location, variable)
    values = values.reshape(-1) if min(values.shape) == 1 else values
    if values.dtype == object:
        values = np.array([cell.item() if cell.size else "" for cell in values])
    if values.dtype.kind == "U":  # A matrix of characters is padded with spaces.
        return np.char.rstrip(values)
    return values.astype(np.int64) if np.all(values % 1 == 0) else values


def _load_hdf5_variable(location: Location, node: Any) -> Array:
    """Load a small variable of version 7.3 in the form in which SciPy returns those of earlier versions."""
    if "MATLAB_object_decode" in node.attrs:
        raise InputError(f"In {location}, {node.name[1:]} is a MATLAB object. Save cellstr({node.name[1:]}) instead.")
    if node.attrs.get("MATLAB_empty"):
        return np.zeros(0)
    values = hdf5.require_internal_dataset(location, node)[()].T
    if node.attrs.get("MATLAB_class") == b"char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
    if values.dtype != object:
        return values
    return np.fromiter((_load_hdf5_variable(location, node.file[reference]) for reference in values.flat), object)


def _load_sparse_matrix(location: Location, group: Any) -> Any:
    """Load a sparse matrix of version 7.3, which is an HDF5 ``group`` with the three arrays of the CSC format."""
    from scipy.sparse import csc_array

    values, row_indices, column_pointers = (
        hdf5.require_internal_dataset(location, group[name])[()] for name in ("data", "ir", "jc")
    )
    shape = (int(group.attrs["MATLAB_sparse"]), len(column_pointers) - 1)
    matrix = csc_array((values, row_indices, column_pointers), shape=shape)
    matrix.check_format()
    return matrix
