"""A zarr array of samples, or a zarr group of samples, labels and file names."""

from typing import Any

from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.ingestion.readers.array_dataset import (
    ArrayDataset,
    collect_file_column,
    collect_labels,
    is_zarr,
    iter_value_batches,
)
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.roles import Field, assign_variable_roles, get_dtype_kind
from bigface.storage.addresses import Location


class ZarrReader(ArrayReader):
    """Reads a zarr array, or the top-level arrays of a group."""

    description = "a zarr array or group"

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return is_zarr(location)

    def read_shard(self, shard: Location) -> ArrayDataset:
        import zarr

        node: Any = zarr.open(shard.to_zarr_store(), mode="r")
        if not isinstance(node, zarr.Group):
            return ArrayDataset(as_lazy_matrix(node), None, {})
        arrays: dict[str, Any] = dict(sorted(node.arrays()))
        fields = [Field(name, array.shape, get_dtype_kind(array.dtype.kind)) for name, array in arrays.items()]
        roles = assign_variable_roles(self.options, fields)
        labels = collect_labels(iter_value_batches(arrays[roles.labels])) if roles.labels else None
        columns = collect_file_column(iter_value_batches(arrays[roles.files])) if roles.files else {}
        return ArrayDataset(as_lazy_matrix(arrays[roles.samples]), labels, columns)
