"""Writers of array files in other programs' formats."""

import h5py
import numpy as np
from scipy import sparse


def save_hdf5(path, **datasets):
    with h5py.File(path, "w") as root:
        for name, values in datasets.items():
            root.create_dataset(name, data=values, compression="gzip")


def save_matlab(path, **variables):
    """Write a file like ``save -v7.3``: a text header, reversed axes, UTF-16 characters, and cells as references."""

    def write_variable(group, name, value):
        """Write ``value`` to ``group[name]``, and return an HDF5 reference to it."""
        if sparse.issparse(value):
            group.create_group(name).update(data=value.data, ir=value.indices, jc=value.indptr)
            group[name].attrs["MATLAB_sparse"] = value.shape[0]
        elif isinstance(value, list):
            references = [
                write_variable(root.require_group("#refs#"), f"{name}{index}", np.array([cell]))
                for index, cell in enumerate(value)
            ]
            group.create_dataset(name, data=[references], dtype=h5py.ref_dtype)
        elif value.dtype.kind == "U":
            padded_strings = np.char.ljust(value, value.itemsize // 4)
            group[name] = padded_strings[:, None].view(np.uint32).astype(np.uint16).T
            group[name].attrs["MATLAB_class"] = np.bytes_("char")
        else:
            group[name] = np.atleast_2d(value).T
        return group[name].ref

    with h5py.File(path, "w", userblock_size=512) as root:
        for name, value in variables.items():
            write_variable(root, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
