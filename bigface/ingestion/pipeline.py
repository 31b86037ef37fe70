"""`ingest`, the entry point for every kind of source."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bigface.dataset import writing
from bigface.dataset.faceset import FACE_SET_KIND, FaceSet
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.row_metadata import RowStatus
from bigface.dataset.schema import Schema
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.image_ingester import ImageIngester
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.preprocessor_selection import CropGuessError, get_stored_preprocessor
from bigface.ingestion.readers.dataset_reader import TargetSchema
from bigface.ingestion.sources import Ingester, open_ingester
from bigface.ingestion.transaction import IngestTransaction
from bigface.linalg.blocks import Array
from bigface.photos.decoding import Size
from bigface.photos.preprocessor import Preprocessor
from bigface.storage.addresses import Location, PathLike, resolve_location
from bigface.storage.store import Manifest, VersionedStore

_INDEX_BYTES_PER_ROW = 110
"""The memory for a stored row's metadata record, and for its entries in the `SourceIndex`."""


def ingest(
    source: PathLike, store: PathLike, size: Size | str | int | None = None, *, memory: Memory = None, **options: Any
) -> FaceSet:
    """Import faces into a face set, atomically. After an interruption, the same call resumes.

    Parameters
    ----------
    source : path or s3:// URL
        A directory, a zip or tar archive, a CSV or TSV list of images or table of embeddings, an array file
        (Parquet, HDF5, MATLAB, NumPy or zarr), or another face set.
    store : path or s3:// URL
        The face set to create or update.
    size : (width, height), str or int, optional
        The size of cropped faces, such as ``(92, 112)`` or ``"92x112"``. By default that of the store, or else one
        chosen from the first images.
    memory : str or int, optional
        The memory budget, such as ``"2GB"``.
    **options
        The following keyword arguments.
    faces : {"auto", "detect", "cropped"}, default "auto"
        ``"detect"`` detects, aligns and describes the face in each image. ``"cropped"`` only resizes each image.
        ``"auto"`` selects ``"cropped"`` if ``size`` is given, or if all images are gray and have one size of at most
        200 pixels a side. An existing store keeps its mode.
    append : bool, default False
        Add the images that the store does not have yet. The store is created if it does not exist.
    sync : bool, default False
        As ``append``, and also update the rows whose files were moved, changed or deleted in the source.
    max_vanished : float, default 0.2
        A sync fails without any change if a larger fraction of the source's images is missing.
    overwrite : bool, default False
        Replace the face set at ``store``.
    skip_bad : bool or "few", default False
        Skip the images that are unreadable or have no label, and list them in the report. With ``"few"``, the ingest
        still fails if there are many.
    network : path, optional
        An ArcFace-style ONNX file that replaces the built-in descriptor network.
    network_channels : {"rgb", "bgr"}, default "rgb"
        The channel order of its input.
    network_scaling : {"-1..1", "0..1", "0..255", "imagenet"}, optional
        The range of its input values. By default it is inferred from the network's own preprocessing.
    network_size : (width, height), optional
        The size of its input. By default the size that the file declares, or else 112 x 112.
    pixels : bool, default True
        Store the crops of detected faces. If False, only their descriptors are stored.
    colour : bool, default False
        Store cropped faces in RGB instead of gray.
    fit : {"crop", "pad", "stretch"}, default "crop"
        How a cropped face of another aspect ratio is resized.
    pattern : str, optional
        A regular expression that extracts the label from a file's name or, if it contains a slash, from its path.
    label : str, optional
        The column of a list, or the column or variable of an array file, that holds the label.
    embedding_column : str, optional
        The column or variable that holds the embeddings. With one column for each value: their prefix, as
        ``"emb_*"``, or their range, as ``"first:last"``.
    labels : array-like of shape (n_samples,) or path, optional
        The labels of an array file that has none: an array, a .npy file, or a text file with one label per line.
    encoding : str, default "utf-8"
        The text encoding of a list, or of the file names in an archive.
    restore : bool or list of str, default False
        Also add the images and identities that were removed or erased from the store: all, or those with these labels.

    Returns
    -------
    FaceSet
        Its ``report`` lists the images that were added, moved, missing, skipped or duplicated.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(3, 4, size=(16, 16))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.savez(f"{directory}/faces.npz", X=X, y=y)
    ...     bf.ingest(f"{directory}/faces.npz", f"{directory}/faces.zarr").shape
    (12, 16, 16)
    """
    pipeline = IngestPipeline(
        resolve_location(source),
        VersionedStore.from_path(store, FACE_SET_KIND),
        IngestOptions(size=size, **options),
        Executor.from_memory_limit(memory),
    )
    return pipeline.run()


def ingest_for_model(
    source: PathLike,
    store: PathLike,
    preprocessor: Preprocessor | None,
    executor: Executor,
    has_label: Callable[[str], bool] | None = None,
    options: IngestOptions | None = None,
) -> FaceSet:
    """Create a face set with a model's ``preprocessor``. ``has_label`` returns whether the model has a label."""
    target_schema = TargetSchema(preprocessor, has_label) if has_label else TargetSchema(preprocessor)
    pipeline = IngestPipeline(
        resolve_location(source),
        VersionedStore.from_path(store, FACE_SET_KIND),
        options or IngestOptions(),
        executor,
        target_schema,
    )
    return pipeline.run()


class IngestPreview(NamedTuple):
    """The result of an ingest, estimated without decoding. A changed or moved file counts as both new and missing."""

    schema: Schema
    labels: EncodedLabels
    """The labels of all the rows that the face set would have."""
    new_count: int
    missing_count: int


@dataclass(frozen=True)
class IngestPipeline:
    """An ingest of one source into one store."""

    source: Location
    target: VersionedStore
    options: IngestOptions
    executor: Executor
    target_schema: TargetSchema | None = None
    """The requirements on a new store. When appending, they are taken from the store."""
    erased_label_keys: frozenset[str] = frozenset()
    """The keys of labels that were erased elsewhere. They are excluded too, unless this store has restored them."""

    def run(self) -> FaceSet:
        """Ingest and commit. If the images turn out not to be crops, restart with ``faces="detect"``."""
        with suppress(CropGuessError):
            return writing.retry_write(self.target, self._write_mode, self._write_version)
        return replace(self, options=replace(self.options, faces="detect")).run()

    def preview_changes(self) -> IngestPreview:
        """Estimate the result of `run`. No image is decoded, and nothing is written."""
        with self._open_transaction(self.target.prepare_write()) as (ingester, transaction):
            new_labels = ingester.find_new_labels(transaction)
        source_index = transaction.source_index
        editor = transaction.metadata_editor
        source_index.restore_reappeared_rows()
        live_mask = editor.row_records["status"] == RowStatus.LIVE
        missing_mask = live_mask & source_index.mask_unseen_rows()[editor.tombstone_count :] & self.options.sync
        remaining_labels = editor.snapshot.read_labels().take_rows(live_mask & ~missing_mask)
        reappeared_mask = live_mask & (source_index.initial_statuses[editor.tombstone_count :] != RowStatus.LIVE)
        return IngestPreview(
            transaction.writer.schema,
            EncodedLabels.from_parts([remaining_labels, new_labels]),
            new_count=len(new_labels) + int(reappeared_mask.sum()),
            missing_count=int(missing_mask.sum()),
        )

    def compute_content_hashes(self, identity: str) -> Array:
        """Return the content hashes of the source's rows with the label ``identity``. Nothing is written."""
        with self._open_transaction(self.target.prepare_write()) as (ingester, transaction):
            return ingester.compute_content_hashes(transaction, identity)

    @property
    def _write_mode(self) -> writing.WriteMode:
        if self.options.append or self.options.sync:
            return "append"
        return "overwrite" if self.options.overwrite else "create"

    def _write_version(self, base: Manifest) -> FaceSet:
        """Make one attempt to ingest the source on top of ``base``."""
        with self._open_transaction(base) as (ingester, transaction):
            ingester.ingest_rows(transaction)
            report = transaction.report
            if not (report.added or transaction.writer.is_appending):
                raise report.make_empty_result_error(self.source)
            faces = FaceSet(self.target, transaction.commit_version())
        faces.report = report
        report.log_warnings()
        return faces

    @contextmanager
    def _open_transaction(self, base: Manifest) -> Iterator[tuple[Ingester, IngestTransaction]]:
        """Open the source, and begin a transaction on top of ``base``."""
        target_schema = self.target_schema
        options = self.options
        overrides = LabelOverrides.from_manifest(base)
        overrides = replace(overrides, erased=overrides.erased | (self.erased_label_keys - overrides.restored))
        # Images from an array file keep their label type, unless they are for a model or a store with text labels.
        has_text_labels = target_schema is not None
        if self._write_mode == "append" and base.version:
            faces = FaceSet(self.target, base)
            self.executor.budget.require_bytes(
                _INDEX_BYTES_PER_ROW * len(faces), f"Comparing a source with {len(faces):,} stored rows"
            )
            preprocessor = get_stored_preprocessor(faces.schema, options, faces.path)
            target_schema = TargetSchema(preprocessor, partial(_is_known_label, faces, overrides))
            if faces.reader:
                options = replace(options, pixels=faces.has_pixels)
            has_text_labels = faces.schema.has_text_labels
        with open_ingester(self.source, self.target.location, target_schema, options, self.executor) as ingester:
            if has_text_labels and isinstance(ingester, ImageIngester):
                ingester.schema = replace(ingester.schema, label_dtype=np.dtype(str).str)
            with writing.SegmentWriter(self.target, base, self._write_mode, ingester.schema, resumable=True) as writer:
                yield ingester, IngestTransaction(writer, str(self.source), self.options, overrides)


def _is_known_label(faces: FaceSet, overrides: LabelOverrides, label: str) -> bool:
    """Return whether ``label`` is blocked, or is in ``faces`` after any renaming."""
    if overrides.is_blocked(label):
        return True
    return bool(faces.get_encoded_labels().mask_classes(overrides.resolve_label(label)).any())
