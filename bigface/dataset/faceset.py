"""`FaceSet`: labeled samples in a versioned, checksummed store."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bigface.caching import cached_property
from bigface.dataset import compaction, editing, erasing, writing
from bigface.dataset.batches import WritableDataset, to_text_column
from bigface.dataset.html_repr import render_html_table
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.snapshot import DataSegment, Snapshot
from bigface.errors import InputError
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor, to_dask
from bigface.execution.label_text import compact_string_array
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, SupportsLazyMatrix, as_lazy_matrix
from bigface.execution.text_columns import SpilledTextColumn, collect_text_column
from bigface.linalg.blocks import Array
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.reader import FaceReader
from bigface.storage.addresses import PathLike
from bigface.storage.store import Manifest, VersionedStore

if TYPE_CHECKING:
    from bigface.dataset.ingest_report import IngestReport

FACE_SET_KIND = "face set"


class FaceSet(SupportsLazyMatrix):
    """One version of a stored set of faces, or a lazy subset of it.

    Create one with `ingest`, `from_arrays` or `open`. It stays at its version when other writers commit, and moves to
    a new one only through its own `append`, `rename`, `remove`, `erase` and `compact`.

    Parameters
    ----------
    store : VersionedStore
        The store of the face set.
    manifest : Manifest
        The manifest of the version to read.

    Attributes
    ----------
    schema : Schema
        The shape, dtype and preprocessor that all samples have in common.
    report : IngestReport or None
        The added, skipped and duplicate images. It is set only on the face set that `ingest` returns.

    Examples
    --------
    >>> import tempfile
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     faces = bf.FaceSet.from_arrays(X, y, f"{directory}/faces.zarr")
    ...     print(faces.shape, len(faces.select("synthetic-007")), len(faces.remove("synthetic-000")))
    (200, 32, 32) 10 190
    """

    report: "IngestReport | None" = None

    def __init__(self, store: VersionedStore, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self.schema = writing.get_schema(manifest)
        self._subset_indices: Array | None = None
        self._label_column: str | None = None

    @classmethod
    def open(cls, path: PathLike, version: int | None = None) -> "FaceSet":
        """Open a stored face set, without reading its samples.

        Parameters
        ----------
        path : str or path-like
            A local path or an ``s3://`` URL.
        version : int, optional
            The version to open. By default the latest.

        Returns
        -------
        FaceSet
            That version of the face set.
        """
        store = VersionedStore.from_path(path, FACE_SET_KIND)
        return cls(store, store.open(version))

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        path: PathLike,
        *,
        columns: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        memory: Memory = None,
    ) -> "FaceSet":
        """Stream samples into a new face set, with their dtype and labels unchanged.

        Parameters
        ----------
        X : NumPy, sparse, zarr or Dask array of shape (n, h, w), (n, h, w, 3) or (n, d), or a FaceSet
            The samples.
        y : array-like of shape (n,)
            The labels, as strings or numbers. None takes the labels of the face set ``X``.
        path : str or path-like
            The local path or ``s3://`` URL of the new store.
        columns : mapping of str to array-like of shape (n,), optional
            Additional metadata of each sample, which is stored as text. By default those of the face set ``X``.
        overwrite : bool
            Replace a face set that exists at ``path``.
        memory : str or int, optional
            The memory budget, such as ``"1GB"``.

        Returns
        -------
        FaceSet
            The new face set.
        """
        store = VersionedStore.from_path(path, FACE_SET_KIND)
        dataset = to_writable_dataset(X, y, columns)
        mode: writing.WriteMode = "overwrite" if overwrite else "create"
        return cls(store, writing.write_dataset(store, mode, dataset, Executor.from_memory_limit(memory)))

    def append(self, X: Any, y: Any, *, columns: Mapping[str, Any] | None = None, memory: Memory = None) -> "FaceSet":
        """Add samples atomically and durably. Other processes may write at the same time.

        Parameters
        ----------
        X : NumPy, sparse, zarr or Dask array of shape (n, ...), or a FaceSet
            The samples. They must have the shape of the stored ones, and a dtype that converts without loss.
        y : array-like of shape (n,)
            The labels, of the same kind as the stored ones. None takes the labels of the face set ``X``.
        columns : mapping of str to array-like of shape (n,), optional
            Additional metadata of each sample, which is stored as text. By default those of the face set ``X``.
        memory : str or int, optional
            The memory budget, such as ``"1GB"``.

        Returns
        -------
        FaceSet
            This face set, at the new version.
        """
        self._require_not_view("append to")
        self._store.open()  # Raises if the store was deleted. The write would otherwise create a new one.
        dataset = to_writable_dataset(X, y, columns)
        manifest = writing.write_dataset(self._store, "append", dataset, Executor.from_memory_limit(memory))
        return self._set_manifest(manifest)

    def rename(self, old: Any, new: Any) -> "FaceSet":
        """Change the label of an identity. Later ingests apply the same change.

        Parameters
        ----------
        old : str or number
            The current label.
        new : str or number
            The new label. If it is in use, the two identities are merged.

        Returns
        -------
        FaceSet
            This face set, at the new version.
        """
        self._require_not_view("rename in")
        return self._set_manifest(editing.rename_identity(self._store, old, new))

    def remove(self, people: Any = (), photos: Any = ()) -> "FaceSet":
        """Soft-delete identities or images. Later ingests skip those images, unless ``restore`` is set.

        The samples stay in the files of the store until `compact`.

        Parameters
        ----------
        people : label or list of labels, optional
            The identities to remove.
        photos : str, int, array-like of those, or boolean mask of shape (n,), optional
            The images to remove, each given by its ``file``, by a path that ends in that, or by its row index.

        Returns
        -------
        FaceSet
            This face set, at the new version.
        """
        self._require_not_view("remove from")
        return self._set_manifest(editing.remove_rows(self._store, people, photos))

    def erase(self, person: Any, *, missing_ok: bool = False) -> "FaceSet":
        """Remove an identity, compact, and block its label, and its rows under any label, from later ingests.

        It is safe to kill, to repeat and to run concurrently.

        Parameters
        ----------
        person : str or number
            The label of the identity.
        missing_ok : bool
            Block an unknown label too. By default it is treated as a typing error.

        Returns
        -------
        FaceSet
            This face set, at the new version.

        Raises
        ------
        InputError
            If the label is unknown, or if the identity's images are stored under another label, as after their
            directory was renamed. The message names that label, and nothing is erased.
        """
        self._require_not_view("erase from")
        erasing.block_identity(self._store, person, missing_ok)
        compaction.compact(self._store)
        self._store.location.purge_old_versions()
        # A concurrent erasure may delete the files of this version, so the labels are read and cached now.
        self._store.read_with_retry(lambda manifest: self._set_manifest(manifest).get_encoded_labels())
        return self

    def is_erased(self, person: Any) -> bool:
        """Return whether a label was erased. The store keeps only hashes of erased labels.

        Parameters
        ----------
        person : str or number
            The label.

        Returns
        -------
        bool
            True if this label, or one that it was renamed to, was erased.
        """
        return self._label_overrides.is_erased(person)

    def compact(self) -> "FaceSet":
        """Merge small segments, and delete removed rows, uncommitted writes and all earlier versions.

        Returns
        -------
        FaceSet
            This face set, at the latest version.
        """
        self._require_not_view("compact")
        return self._set_manifest(compaction.compact(self._store))

    def __len__(self) -> int:
        if self._subset_indices is not None:
            return len(self._subset_indices)
        return sum(ref.row_count for ref in self._manifest.segments)

    @property
    def path(self) -> str:
        """The local path or ``s3://`` URL of the store."""
        return str(self._store.location)

    @property
    def version(self) -> int:
        """The version of the store that this object reads."""
        return self._manifest.version

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples, followed by the shape of one sample."""
        return (len(self), *self.schema.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the samples."""
        return np.dtype(self.schema.dtype)

    @property
    def loader(self) -> CropResizer | None:
        """The resizer that converts a cropped image to a sample of this set, or None if the samples are not images."""
        return self.schema.loader

    @property
    def reader(self) -> FaceReader | None:
        """The reader that detected the faces and computed their descriptors, or None if there was no detection."""
        return self.schema.reader

    @property
    def has_pixels(self) -> bool:
        """Whether the samples are images."""
        return self.schema.has_pixels

    @property
    def images(self) -> Any:
        """The samples, as a lazy Dask array. For detected faces, the aligned crops or, without those, descriptors."""
        return to_dask(self.to_lazy_matrix())

    @property
    def descriptors(self) -> Any:
        """The descriptors of detected faces, as a lazy (n, d) Dask array of unit rows. Otherwise None."""
        matrix = self.get_descriptor_matrix()
        return None if matrix is None else to_dask(matrix)

    @property
    def boxes(self) -> Array | None:
        """The (n, 4) left, top, right and bottom of each detected face in its image. Otherwise None."""
        if self.reader is None:
            return None
        return self._snapshot.gather_arrays(
            lambda segment: segment.arrays["boxes"].read(), np.empty((0, 4), np.int32), self._stored_row_indices
        )

    @property
    def labels(self) -> Array:
        """The (n,) label of each sample."""
        return self.get_encoded_labels().to_array()

    @property
    def people(self) -> Array:
        """The (c,) distinct labels, sorted."""
        return self.get_encoded_labels().classes.copy()

    @property
    def columns(self) -> list[str]:
        """The names of the metadata columns. Ingested images have ``file``."""
        return list(dict.fromkeys(name for segment in self._snapshot.data_segments for name in segment.column_names))

    def column(self, name: str) -> Array:
        """Return the values of a metadata column.

        Parameters
        ----------
        name : str
            One of `columns`, or ``"person"`` for the stored labels.

        Returns
        -------
        ndarray of str, of shape (n,)
            The value of each sample. It is empty for samples that were added without the column.
        """
        if name == "person" and name not in self.columns:
            labels = self._read_stored_labels()
            return compact_string_array(to_text_column(labels.classes))[labels.indices]
        if name not in self.columns:
            raise InputError(f"{self.path} has no column {name!r}. Its columns: {', '.join(self.columns) or 'none'}.")
        return compact_string_array(self._snapshot.read_column(name, self._stored_row_indices))

    def files(self) -> Array:
        """Return the ``file`` of each sample.

        Returns
        -------
        ndarray of shape (n,)
            The file names, which are empty for samples without one. Unlike `column`, it has NumPy's StringDType.
        """
        return self._snapshot.read_column("file", self._stored_row_indices)

    def __getitem__(self, index: Any) -> "FaceSet":
        """Return a lazy subset.

        Parameters
        ----------
        index : int, slice, array of int, or boolean mask of shape (n,)
            The rows to select, in order.

        Returns
        -------
        FaceSet
            A read-only view of those rows.
        """
        # scikit-learn selects rows as X[indices, ...].
        if isinstance(index, tuple) and index[1:] == (...,):
            index = index[0]
        if isinstance(index, slice):
            row_indices = np.arange(*index.indices(len(self)))
        else:
            row_indices = np.atleast_1d(np.arange(len(self))[index])
        stored_indices = self._stored_row_indices
        view = self._create_view()
        view._subset_indices = row_indices if stored_indices is None else stored_indices[row_indices]
        return view

    def select(self, people: Any = None, **columns: Any) -> "FaceSet":
        """Return the lazy subset that matches all the conditions.

        Parameters
        ----------
        people : label or list of labels, optional
            The identities to select. By default all.
        **columns : value or list of values
            For each named column, the accepted values. They are compared as text.

        Returns
        -------
        FaceSet
            A read-only view of the matching rows.
        """
        keep_mask = np.ones(len(self), bool) if people is None else self.get_encoded_labels().mask_rows(people)
        for name, accepted_values in columns.items():
            keep_mask &= np.isin(self.column(name), np.asarray(accepted_values, str))
        return self[keep_mask]

    def labelled_by(self, column: str) -> "FaceSet":
        """Return the same samples with a column as their label, such as the expression instead of the identity.

        Parameters
        ----------
        column : str
            The name of a column that has a value for every sample.

        Returns
        -------
        FaceSet
            A read-only view with the new labels.
        """
        empty_count = np.count_nonzero(self.column(column) == "")
        if empty_count:
            raise InputError(f"{empty_count:,} samples have no {column!r}. Select those that have one first.")
        view = self._create_view()
        view._label_column = column
        return view

    def info(self) -> dict[str, Any]:
        """Return the summary that ``bigface info`` shows.

        Returns
        -------
        dict
            JSON values, such as the counts ``images`` and ``people``, and the ``shape`` and ``dtype`` of a sample.
        """
        class_sizes = self.get_encoded_labels().count_rows_per_class()
        size_summary = {"min": 0, "median": 0, "max": 0}
        if len(class_sizes):
            size_summary["min"] = int(class_sizes.min())
            size_summary["median"] = int(np.median(class_sizes))
            size_summary["max"] = int(class_sizes.max())
        preprocessor = self.schema.preprocessor
        return {
            "kind": FACE_SET_KIND,
            "path": self.path,
            "version": self.version,
            "images": len(self),
            "people": len(class_sizes),
            "images_per_person": size_summary,
            "shape": list(self.schema.shape),
            "dtype": self.schema.dtype,
            "sparse": self.schema.sparse,
            "bytes": int(self.to_lazy_matrix().nbytes),
            "segments": len(self._snapshot.data_segments),
            "columns": self.columns,
            "loader": None if self.reader else self.schema.to_json()["loader"],
            "faces": preprocessor.mode if preprocessor else None,
            "network": self.reader and self.reader.signature,
        }

    def __repr__(self) -> str:
        sample_type = self.schema.format_sample_type()
        return f"FaceSet({self.path!r}, version {self.version}: {len(self):,} samples of {sample_type})"

    def _repr_html_(self) -> str:
        return render_html_table(self.info(), self.get_encoded_labels(), self.schema)

    def __array__(self, *_arguments: Any, **_options: Any) -> Array:
        raise InputError("A FaceSet may be larger than memory. To load it all, use faces.images.compute().")

    def to_lazy_matrix(self) -> LazyMatrix:
        """Return the samples, without reading them.

        Returns
        -------
        LazyMatrix
            An n x d matrix with one flattened sample in each row.
        """
        return self._select_rows(self._snapshot.to_lazy_matrix())

    def get_descriptor_matrix(self) -> LazyMatrix | None:
        """Return the descriptors of detected faces. Reading them reads no pixels.

        Returns
        -------
        LazyMatrix or None
            A matrix with one descriptor in each of its n rows, or None if the faces were not detected.
        """
        if self.reader is None:
            return None
        return self._select_rows(self._snapshot.get_auxiliary_matrices()["descriptors"])

    def get_defect_rows(self) -> LazyMatrix | None:
        """Return the blur, noise and compression measurements of detected faces.

        Returns
        -------
        LazyMatrix or None
            A matrix with n rows and one column for each measurement, or None if they are not stored.
        """
        if not self._snapshot.has_defects:
            return None
        return self._select_rows(self._snapshot.get_auxiliary_matrices()["defects"])

    def get_encoded_labels(self) -> EncodedLabels:
        """Return the labels in categorical form. They are read once, and then cached.

        Returns
        -------
        EncodedLabels
            The (c,) distinct labels, and the (n,) index of each sample's label.
        """
        return self._labels

    def read_row_hashes(self) -> Array:
        """Return two hashes of each row, neither of which depends on the order of the rows.

        Returns
        -------
        ndarray of uint64, of shape (n, 2)
            The hash of the values (column `CONTENT_HASH`), and of those with the label and base name (`ROW_HASH`).
        """
        return self._snapshot.gather_arrays(
            DataSegment.read_row_hashes, np.empty((0, 2), np.uint64), self._stored_row_indices
        )

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot.open(self._store, self._manifest)

    @cached_property
    def _label_overrides(self) -> LabelOverrides:
        return LabelOverrides.from_manifest(self._manifest)

    @cached_property
    def _stored_row_indices(self) -> Array | None:
        """The index in the snapshot of each row of this set, or None if it has all the stored rows in order."""
        if self._subset_indices is not None:
            return self._subset_indices
        if all(segment.live_count == segment.row_count for segment in self._snapshot.data_segments):
            return None
        return np.flatnonzero(self._snapshot.read_live_mask())

    @cached_property
    def _labels(self) -> EncodedLabels:
        if self._label_column:
            return EncodedLabels.from_values(self.column(self._label_column))
        return self._read_stored_labels()

    def _read_stored_labels(self) -> EncodedLabels:
        """Return the identity of each row, regardless of `labelled_by`."""
        labels = self._snapshot.read_labels()
        return labels if self._stored_row_indices is None else labels.take_rows(self._stored_row_indices)

    def _select_rows(self, matrix: LazyMatrix) -> LazyMatrix:
        """Return the rows of this set, from a ``matrix`` that has all the stored rows."""
        return matrix if self._stored_row_indices is None else matrix.take_rows(self._stored_row_indices)

    def _create_view(self) -> "FaceSet":
        """Return a copy that shares the snapshot, but no other cached property."""
        view = FaceSet(self._store, self._manifest)
        view._snapshot = self._snapshot
        view._subset_indices = self._subset_indices
        view._label_column = self._label_column
        return view

    def _set_manifest(self, manifest: Manifest) -> "FaceSet":
        """Move this object to the version ``manifest``, and clear its cached properties."""
        self.__dict__ = vars(FaceSet(self._store, manifest))
        return self

    def _require_not_view(self, action: str) -> None:
        """Raise InputError if this is a subset or a result of `labelled_by`. ``action`` is a verb for the message."""
        if self._subset_indices is not None or self._label_column:
            raise InputError(f"You cannot {action} a subset or a relabeled view. Use FaceSet.open({self.path!r}).")


def is_face_set(path: PathLike) -> bool:
    """Return whether ``path`` is a directory whose latest manifest is that of a face set."""
    store = VersionedStore.from_path(path)
    return not store.location.is_file() and store.read_latest_manifest().kind == FACE_SET_KIND


def resolve_labeled_input(X: Any, y: Any) -> tuple[LazyMatrix, EncodedLabels]:
    """Return ``X`` as a lazy matrix, and its labels: ``y``, or by default those of the face set ``X``."""
    matrix = as_lazy_matrix(X)
    if not len(matrix):
        raise InputError("Found 0 sample(s): the set is empty. Add some faces first.")
    if y is not None:
        return matrix, EncodedLabels.from_values(y, len(matrix))
    if not isinstance(X, FaceSet):
        raise InputError("This requires y to be passed, but the target y is None. Give labels, or a FaceSet.")
    return matrix, X.get_encoded_labels()


def to_writable_dataset(X: Any, y: Any, columns: Mapping[str, Any] | None = None) -> WritableDataset:
    """Validate the arguments of `FaceSet.from_arrays`. A face set ``X`` provides its columns and auxiliary arrays."""
    matrix, labels = resolve_labeled_input(X, y)
    if columns is None and isinstance(X, FaceSet):
        columns = {name: collect_text_column(partial(_read_column_slice, X, name), len(X)) for name in X.columns}
    text_columns: dict[str, Any] = {
        str(name): values if isinstance(values, SpilledTextColumn) else to_text_column(values)
        for name, values in (columns or {}).items()
    }
    for name, values in text_columns.items():
        if values.shape != (len(matrix),):
            raise InputError(
                f"Column {name!r} has shape {values.shape}. Give one value for each of {len(matrix):,} samples."
            )
    if not isinstance(X, FaceSet):
        return WritableDataset(matrix, labels, text_columns, CropResizer.from_shape(matrix.shape))
    stored_matrices = X._snapshot.get_auxiliary_matrices()
    auxiliary_matrices = {name: X._select_rows(stored_matrices[name]) for name in X._snapshot.auxiliary_names}
    return WritableDataset(matrix, labels, text_columns, X.loader, X.reader, auxiliary_matrices)


def _read_column_slice(faces: FaceSet, name: str, row_slice: slice) -> Array:
    """Return the values of the column ``name`` for the rows ``row_slice`` of ``faces``."""
    return faces._snapshot.read_column(name, faces[row_slice]._stored_row_indices)
