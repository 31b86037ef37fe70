"""Inference with a trained model. It imports neither scikit-learn nor SciPy, so that commands start quickly."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, repeat, zip_longest
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.linalg.blocks import Array, Block, resize_blocks
from bigface.photos.reader import Box
from bigface.recognition.calibration import Calibration
from bigface.recognition.encoder import Encoder, estimate_norm, iter_concatenated_blocks
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery import Gallery
from bigface.recognition.gallery_shards import GalleryShard, can_fit_in_memory
from bigface.recognition.input_spec import InputSpec
from bigface.recognition.inputs import ProbeBatch, iter_probe_batches
from bigface.recognition.match_config import MatchConfig
from bigface.recognition.nearest_images import NearestImageLookup
from bigface.recognition.options import ThresholdConfig
from bigface.recognition.results import Identification, IdentifiedFace, Match, Verification
from bigface.search.shards import SearchResult, estimate_probe_bytes

# Scores do not depend on the norm, but one this far from the training norm indicates another source of embeddings.
_MAX_NORM_RATIO = 8
_VERIFICATION_BATCH_SIZE = 1024


@dataclass
class _MatcherCache:
    """The values that a `Matcher` derives from a gallery of features on first use."""

    search_gallery: Gallery | None = None
    nearest_image_lookup: NearestImageLookup | None = None


@dataclass(frozen=True, eq=False)
class Matcher:
    """The path from input to results: samples, features, embeddings, a gallery search and a threshold."""

    input_spec: InputSpec
    encoder: Encoder
    match_config: MatchConfig
    gallery: Gallery
    calibration: Calibration | None
    """None only in a model of format 1 or 2 that has no threshold, and so accepts every probe."""
    keeps_features: bool
    """Whether the gallery's rows are features. Otherwise they are embeddings."""
    _cache: _MatcherCache = field(default_factory=_MatcherCache, init=False, repr=False)

    def get_threshold(self, threshold_config: ThresholdConfig) -> float | None:
        """Return the identification threshold.

        None accepts every probe. inf, if ``false_accept`` is set and no threshold can be estimated, accepts none.
        """
        if threshold_config.threshold is not None or not (self.calibration and threshold_config.false_accept):
            return threshold_config.threshold
        return self.calibration.compute_threshold(threshold_config.false_accept, self.gallery.identity_count)

    def get_verification_threshold(self, threshold_config: ThresholdConfig) -> float | None:
        """Return the verification threshold. None and inf mean the same as for `get_threshold`."""
        if threshold_config.threshold is not None or not (self.calibration and threshold_config.false_accept):
            return threshold_config.threshold
        return self.calibration.compute_verification_threshold(threshold_config.false_accept)

    def get_search_gallery(self, executor: Executor) -> Gallery:
        """Return the embeddings that probes are compared with. A gallery of features is embedded on first use."""
        if not self.keeps_features:
            return self.gallery
        if self._cache.search_gallery is None:
            self._cache.search_gallery = self._embed_gallery(executor)
        return self._cache.search_gallery

    def _embed_gallery(self, executor: Executor) -> Gallery:
        if self.match_config.uses_centroids:
            features = as_lazy_matrix(self.gallery.compute_centroids(executor)[0])
            labels = EncodedLabels.from_classes(self.gallery.labels.classes)
            file_names = None
        else:
            features = self.gallery.to_lazy_matrix()
            labels = self.gallery.labels
            file_names = self.gallery.file_names
        return Gallery.from_matrices(
            [self.encoder.encode_matrix(features)], labels, executor.to_driver_only(), file_names
        )

    def extract_features(self, samples: FeatureDataset) -> list[LazyMatrix]:
        """Return each feature of validated samples. One of a very different norm raises `InputError` when read."""
        features = []
        for projection, matrix in zip(self.encoder.projections, self.input_spec.extract_features(samples), strict=True):
            if projection.norm:
                matrix = replace(matrix, stages=(*matrix.stages, partial(_check_norm, projection.norm)))
            features.append(matrix)
        return features

    def embed_samples(self, samples: FeatureDataset) -> list[LazyMatrix]:
        """Return the embeddings of validated samples, as a matrix for each feature's columns."""
        return self.encoder.encode_separately(self.extract_features(samples))

    def to_gallery_rows(self, samples: FeatureDataset) -> list[LazyMatrix]:
        """Return validated samples in the gallery's representation: features or embeddings."""
        return self.extract_features(samples) if self.keeps_features else self.embed_samples(samples)

    def search_batches(
        self, samples: FeatureDataset, top: int, executor: Executor
    ) -> Iterator[tuple[Array, Array, SearchResult]]:
        """Search for validated samples, in batches that fit the budget.

        Yields each batch in the gallery's representation, its embeddings, and their ``top`` best identities.
        """
        search_gallery = self.get_search_gallery(executor)
        executor = executor.with_reserved_bytes(min(search_gallery.resident_bytes, executor.budget.gallery_bytes))
        top = min(top, search_gallery.identity_count)
        candidate_count = max(top, self.match_config.neighbor_count)
        bytes_per_probe = executor.budget.thread_count * estimate_probe_bytes(self.encoder.dimension, candidate_count)
        batch_size = max(1, int(executor.budget.probe_bytes // bytes_per_probe))
        blocks = iter_concatenated_blocks(self.to_gallery_rows(samples), executor, "Embedding")
        for block in resize_blocks(blocks, batch_size):
            probes = self.encoder(block) if self.keeps_features else block
            yield block, probes, self.match_config.rank_identities(search_gallery.index_shards, probes, top, executor)

    def predict_best(self, samples: FeatureDataset, executor: Executor) -> tuple[Array, Array]:
        """Return the label and the score of each validated sample's best identity, both of shape (n_samples,)."""
        results = [result for _, _, result in self.search_batches(samples, 1, executor)]
        row_indices = np.concatenate([np.zeros(0, int), *(result.row_indices[:, 0] for result in results)])
        scores = np.concatenate([np.zeros(0), *(result.scores[:, 0] for result in results)])
        search_gallery = self.get_search_gallery(executor)
        labels = search_gallery.gather_metadata(row_indices, GalleryShard.get_labels).tolist()
        if not labels:
            return search_gallery.shards[0].labels.classes[:0], scores
        return np.array(labels), scores

    def predict(self, X: Any, executor: Executor) -> Array:
        """Return the best label for each image's main face, or None for an image without a face."""
        predictions = []
        for batch in iter_probe_batches(X, self.input_spec, executor, detect_blanks=False):
            labels, _ = self.predict_best(batch.select_main_faces(), executor)
            predictions.append(_fill_faceless_images(labels, batch, None))
        return np.concatenate(predictions)

    def identify(
        self, X: Any, top: int, threshold_config: ThresholdConfig, executor: Executor, skip_bad: bool = False
    ) -> Iterator[tuple[str | None, Identification]]:
        """Yield the file name of each image, or None, and its result. ``skip_bad`` omits unreadable images."""
        if not isinstance(top, int | np.integer) or top < 1:
            raise InputError(f"top={top!r} is not usable: ask for 1 or more matches.")
        threshold = self.get_threshold(threshold_config)
        _warn_if_threshold_is_unknown(threshold)
        matcher = self
        batches = iter_probe_batches(X, self.input_spec, executor, detect_blanks=True, skip_bad=skip_bad)
        for batch_index, batch in enumerate(batches):
            if batch_index == 1:  # A single search is faster without the copy.
                matcher = self._with_resident_gallery(executor)
            match_lists = matcher._iter_matches(batch.samples, top, executor)
            faces = map(partial(_apply_threshold, threshold), match_lists, batch.boxes or repeat(None))
            for face_count, file_name in zip(
                batch.face_counts.tolist(), batch.file_names or repeat(None), strict=False
            ):
                yield file_name, Identification.from_faces(list(islice(faces, face_count)))

    def _with_resident_gallery(self, executor: Executor) -> "Matcher":
        """Return the matcher with its gallery of embeddings loaded from the store into memory, if it fits."""
        is_stored = all(shard.matrix.immutable for shard in self.gallery.shards)
        if is_stored and not self.keeps_features and can_fit_in_memory(self.gallery.nbytes, executor):
            return replace(self, gallery=self.gallery.copy_from_store(executor))
        return self

    def _iter_matches(self, samples: FeatureDataset, top: int, executor: Executor) -> Iterator[list[Match]]:
        """Yield the ``top`` best matches of each validated sample."""
        search_gallery = self.get_search_gallery(executor)
        for block, _, result in self.search_batches(samples, top, executor):
            if self.keeps_features and self.match_config.uses_centroids and self.gallery.file_names is not None:
                # The row index of a centroid is its label index.
                file_names = self._get_nearest_image_lookup().find_nearest_images(block, result.row_indices, executor)
            else:
                file_names = search_gallery.gather_metadata(result.row_indices, GalleryShard.get_file_names)
            file_names[file_names == ""] = None
            labels = search_gallery.gather_metadata(result.row_indices, GalleryShard.get_labels)
            for match_fields in zip(labels.tolist(), result.scores.tolist(), file_names.tolist(), strict=True):
                yield list(map(Match, *match_fields))

    def _get_nearest_image_lookup(self) -> NearestImageLookup:
        if self._cache.nearest_image_lookup is None:
            main_feature_count = self.encoder.projections[0].feature_count
            self._cache.nearest_image_lookup = NearestImageLookup(self.gallery, main_feature_count)
        return self._cache.nearest_image_lookup

    def embed_main_faces(self, X: Any, executor: Executor, detect_blanks: bool) -> Iterator[Array]:
        """Yield blocks with the embedding of each image's main face. The row of an image without a face is NaN."""
        for batch in iter_probe_batches(X, self.input_spec, executor, detect_blanks):
            blocks = iter_concatenated_blocks(self.embed_samples(batch.select_main_faces()), executor, "Embedding")
            if batch.face_counts.all():
                yield from blocks
            else:
                empty_block = np.zeros((0, self.encoder.dimension), np.float32)
                yield _fill_faceless_images(np.vstack([empty_block, *blocks]), batch, np.nan)

    def verify(
        self, first: Any, second: Any, threshold_config: ThresholdConfig, executor: Executor
    ) -> list[Verification]:
        """Compare the main face of each image in ``first`` with that of the corresponding image in ``second``."""
        block_streams = [
            resize_blocks(self.embed_main_faces(X, executor, detect_blanks=True), _VERIFICATION_BATCH_SIZE)
            for X in (first, second)
        ]
        scores = []
        first_count = 0
        second_count = 0
        for first_block, second_block in zip_longest(*block_streams, fillvalue=np.zeros(0)):
            first_count += len(first_block)
            second_count += len(second_block)
            if first_count == second_count:
                scores += self.match_config.metric.score_pairs(first_block, second_block).tolist()
        if first_count != second_count:
            raise InputError(
                f"There are {first_count:,} first photos and {second_count:,} second ones. Give them in pairs."
            )
        threshold = self.get_verification_threshold(threshold_config)
        _warn_if_threshold_is_unknown(threshold)
        return [_make_verification(score, threshold) for score in scores]


def _apply_threshold(threshold: float | None, matches: list[Match], box: Box | None) -> IdentifiedFace:
    is_accepted = threshold is None or matches[0].score > threshold
    return IdentifiedFace(box, matches[0].person if is_accepted else None, matches)


def _make_verification(score: float, threshold: float | None) -> Verification:
    if math.isnan(score):
        return Verification(False, score, no_face=True)
    return Verification(None if threshold is None else score > threshold, score)


def _check_norm(expected_norm: float, block: Block) -> Block:
    """Return ``block``. Raise `InputError` if its median norm is far from ``expected_norm``."""
    norm = estimate_norm(block)
    if norm and not 1 / _MAX_NORM_RATIO <= norm / expected_norm <= _MAX_NORM_RATIO:
        raise InputError(
            f"These samples are on another scale: their median norm is {norm:.3g}, and that of the training samples "
            f"was {expected_norm:.3g}. Check that they come from the same network, and normalize both sets or neither."
        )
    return block


def _warn_if_threshold_is_unknown(threshold: float | None) -> None:
    if threshold == math.inf:
        warnings.warn(
            "This model has no threshold for strangers, so it accepts no probe. Give threshold= (--threshold), or "
            "train it with the default method and a false_accept rate. false_accept=None (--false-accept off) returns "
            "the nearest identity for every probe.",
            stacklevel=4,
        )


def _fill_faceless_images(values: Array, batch: ProbeBatch, fill_value: Any) -> Array:
    """Expand ``values``, which has a row for each image of ``batch`` that has a face, to a row for every image."""
    if batch.face_counts.all():
        return values
    dtype = object if fill_value is None else values.dtype
    expanded = np.full((len(batch.face_counts), *values.shape[1:]), fill_value, dtype)
    expanded[batch.face_counts > 0] = values
    return expanded
