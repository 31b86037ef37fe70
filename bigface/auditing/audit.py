"""`audit` and its result."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from bigface.auditing.embedding import MAX_DIMENSION, embed_for_audit
from bigface.auditing.findings import Finding
from bigface.auditing.label_issues import IdentitySums, LabelAuditor, LabelOutliers
from bigface.auditing.near_duplicates import (
    SIGNATURE_WORD_COUNT,
    compute_signatures,
    find_near_duplicates,
    generate_hyperplanes,
)
from bigface.auditing.unusable import find_unusable_rows
from bigface.evaluation.labeled_dataset import LabeledDataset, LabeledInput
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.linalg.blocks import Array, iter_slices, resize_blocks
from bigface.recognition.training.training_config import resolve_main_feature
from bigface.storage.addresses import PathLike

_RESIDENT_BYTES_PER_ROW = 130
_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Each finding is a dict, and each list starts with its most confident finding.

    A likeness is a normalized mean cosine: 0 for two typical identities, and 1 for two typical images of one.

    Parameters
    ----------
    dataset : LabeledDataset
        The audited samples and labels.
    memory : str, int or None
        The memory budget for `report`.
    mislabelled : list of dict
        Images with a probably incorrect label: ``image``, ``row``, ``person``, ``looks_like`` (None if no identity
        matches), and the likeness to each of the two, ``own`` and ``other``.
    same_person : list of dict
        Pairs of labels that are probably one identity: ``people``, their image counts ``photos``, and ``likeness``.
    mixed : list of dict
        Labels whose only two images do not match: ``images``, ``rows``, ``people`` and ``likeness``.
    near_duplicates : list of dict
        Groups of copies: ``images``, ``rows``, ``people``, and the lowest ``cosine`` that links them.
    unusable : list of dict
        Blank, noisy or blurred images: ``image``, ``row``, ``person`` and ``reason``.
    """

    dataset: LabeledDataset
    memory: Memory
    mislabelled: list[Finding] = field(default_factory=list)
    same_person: list[Finding] = field(default_factory=list)
    mixed: list[Finding] = field(default_factory=list)
    near_duplicates: list[Finding] = field(default_factory=list)
    unusable: list[Finding] = field(default_factory=list)

    @property
    def findings(self) -> dict[str, list[Finding]]:
        """The five lists of findings, by kind."""
        return {
            "mislabelled": self.mislabelled,
            "same_person": self.same_person,
            "mixed": self.mixed,
            "near_duplicates": self.near_duplicates,
            "unusable": self.unusable,
        }

    def to_json(self) -> dict[str, Any]:
        """Return the object that ``bigface audit --json`` prints.

        Returns
        -------
        dict
            The counts ``images`` and ``people``, and the lists of `findings`.
        """
        return {"images": len(self.dataset.labels), "people": len(self.dataset.labels.classes), **self.findings}

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report. It contains face images.

        Parameters
        ----------
        path : path or s3:// address
            The file to write or replace.
        """
        from bigface.reports.audit_report import write_audit_report

        write_audit_report(self.dataset, self.findings, path, Executor.from_memory_limit(self.memory))

    def __repr__(self) -> str:
        counts_text = ", ".join(f"{kind}: {len(findings):,}" for kind, findings in self.findings.items())
        return f"Audit({counts_text})"


def audit(faces: LabeledInput, *, memory: Memory = None) -> Audit:
    """Find incorrect labels, duplicate identities, near-duplicate images and unusable images.

    The input is not modified. The audit makes up to three passes over it, and reads a sample and the suspect rows
    again. The calling process holds about 130 bytes for each row, and two vectors for each identity.

    Parameters
    ----------
    faces : FaceSet or tuple (X, y)
        The labeled samples: ``X`` of shape (n_samples, ...) and ``y`` of shape (n_samples,).
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    Audit
        The findings of each kind.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(20, 10, size=(24, 28))
    >>> y[15] = y[0]
    >>> [finding["row"] for finding in bf.audit((X, y)).mislabelled]
    [15]
    """
    dataset = LabeledDataset.from_input(faces)
    executor = Executor.from_memory_limit(memory)
    features = dataset.samples.get_features(resolve_main_feature("auto", dataset.samples))
    identity_bytes = 8 * min(features.feature_count, MAX_DIMENSION)
    resident_bytes = _RESIDENT_BYTES_PER_ROW * len(features) + identity_bytes * len(dataset.labels.classes)
    executor.budget.require_bytes(1.25 * resident_bytes, "The audit", "audit a part, such as faces.select(people)")
    executor = executor.with_reserved_bytes(resident_bytes)

    reasons_by_row = find_unusable_rows(dataset.samples.matrix, executor)
    unusable = [_make_image_finding(dataset, row_index, reason=reason) for row_index, reason in reasons_by_row.items()]
    usable_rows = np.delete(np.arange(len(features), dtype=np.int32), list(reasons_by_row))
    if len(usable_rows) < 2:
        return Audit(dataset, memory, unusable=unusable)

    labels = dataset.labels.take_rows(usable_rows)
    embeddings = embed_for_audit(features.take_rows(usable_rows), labels, executor)
    if embeddings.nbytes < executor.budget.cache_bytes:
        embedding_bytes = embeddings.nbytes
        embeddings = as_lazy_matrix(executor.load_array(embeddings, "Projecting"))
        executor = executor.with_reserved_bytes(embedding_bytes)
    identity_sums, signatures, mated_cosines = _compute_statistics(embeddings, labels, executor)
    normalizer = identity_sums.fit_normalizer(mated_cosines)

    duplicate_groups = find_near_duplicates(embeddings, signatures, labels.indices, normalizer.mated_cosine, executor)
    near_duplicates = [
        _make_group_finding(dataset, usable_rows[row_indices], cosine=_round_score(cosine))
        for row_indices, cosine in duplicate_groups
    ]
    near_duplicates.sort(key=lambda finding: (-len(finding["people"]), -finding["cosine"]))
    if len(labels.classes) < 2 or not normalizer.is_discriminative:
        warnings.warn(
            "The names were not checked: that requires at least two people, whose photos are more similar within a "
            "person than between people. If the photos are not cropped to the face, ingest them with --faces detect.",
            stacklevel=2,
        )
        return Audit(dataset, memory, near_duplicates=near_duplicates, unusable=unusable)

    def is_label_corroborated(usable_index: int) -> bool:
        return _has_label_in_file_name(dataset, usable_rows[usable_index])

    auditor = LabelAuditor(embeddings, labels, identity_sums, normalizer, is_label_corroborated, executor)
    mislabeled, mixed = _describe_outliers(auditor.find_label_outliers(mated_cosines), dataset, usable_rows, labels)
    duplicate_identities = _describe_identity_pairs(*auditor.find_duplicate_identities(), labels)
    return Audit(dataset, memory, mislabeled, duplicate_identities, mixed, near_duplicates, unusable)


def _compute_statistics(
    embeddings: LazyMatrix, labels: EncodedLabels, executor: Executor
) -> tuple[IdentitySums, Array, Array]:
    """Return, in two passes, the identity sums, each row's signature, and each row's mean cosine to its mates."""

    def iter_batches(progress_description: str) -> Iterator[tuple[slice, Array]]:
        blocks = resize_blocks(executor.iter_blocks(embeddings, progress_description), _BATCH_SIZE)
        return zip(iter_slices(len(labels), _BATCH_SIZE), blocks, strict=True)

    identity_count = len(labels.classes)
    dimension = embeddings.feature_count
    identity_sums = IdentitySums(np.zeros((identity_count, dimension), np.float32), np.zeros(identity_count, np.int64))
    signatures = np.empty((len(labels), SIGNATURE_WORD_COUNT), np.uint64, order="F")
    hyperplanes = generate_hyperplanes(dimension)
    for row_slice, block in iter_batches("Averaging people"):
        identity_sums.add(block, labels.indices[row_slice])
        signatures[row_slice] = compute_signatures(block, hyperplanes)
    cosine_batches = [
        identity_sums.compute_mated_cosines(block, labels.indices[row_slice])
        for row_slice, block in iter_batches("Checking labels")
    ]
    return identity_sums, signatures, np.concatenate(cosine_batches)


def _describe_outliers(
    outliers: LabelOutliers, dataset: LabeledDataset, usable_rows: Array, labels: EncodedLabels
) -> tuple[list[Finding], list[Finding]]:
    """Return the ``mislabelled`` and the ``mixed`` findings. ``outliers`` and ``labels`` index ``usable_rows``."""
    undecided_classes = labels.indices[outliers.row_indices[outliers.undecided_mask]]
    undecided_class_rows = np.flatnonzero(np.isin(labels.indices, undecided_classes))
    inlier_rows_by_class = {
        labels.indices[row]: row for row in np.setdiff1d(undecided_class_rows, outliers.row_indices)
    }
    mislabeled: list[Finding] = []
    mixed: list[Finding] = []
    for row_index, mated_score, candidate_index, candidate_score, is_undecided in zip(*outliers, strict=True):
        if is_undecided:
            pair_rows = np.sort([row_index, inlier_rows_by_class[labels.indices[row_index]]])
            mixed.append(_make_group_finding(dataset, usable_rows[pair_rows], likeness=_round_score(mated_score)))
        else:
            finding = _make_image_finding(
                dataset,
                usable_rows[row_index],
                looks_like=labels.classes.item(candidate_index) if candidate_index >= 0 else None,
                own=_round_score(mated_score),
                other=_round_score(candidate_score),
            )
            mislabeled.append(finding)
    mislabeled.sort(key=lambda finding: finding["own"] - finding["other"])
    mixed.sort(key=lambda finding: finding["likeness"])
    return mislabeled, mixed


def _describe_identity_pairs(class_pairs: Array, scores: Array, labels: EncodedLabels) -> list[Finding]:
    """Return the ``same_person`` findings for ``class_pairs``, of shape (n_pairs, 2), by decreasing score."""
    image_counts = labels.count_rows_per_class()
    findings: list[Finding] = [
        {
            "people": labels.classes[pair].tolist(),
            "photos": image_counts[pair].tolist(),
            "likeness": _round_score(score),
        }
        for pair, score in zip(class_pairs, scores, strict=True)
    ]
    return sorted(findings, key=lambda finding: -finding["likeness"])


def _has_label_in_file_name(dataset: LabeledDataset, row_index: int) -> bool:
    """Return whether the letters of a row's label occur in its file name, ignoring case.

    Digits and labels of up to 3 letters do not count, because they could match by chance.
    """
    if dataset.samples.file_names is None:
        return False
    label_letters = _extract_letters(str(dataset.get_label(row_index)))
    file_letters = _extract_letters(PurePath(dataset.get_file_name(row_index)).stem)
    return len(label_letters) > 3 and label_letters in file_letters


def _extract_letters(text: str) -> str:
    return re.sub(r"[\W\d_]", "", text).casefold()


def _make_image_finding(dataset: LabeledDataset, row_index: int, **details: Any) -> Finding:
    label = dataset.get_label(row_index)
    return {"image": dataset.get_file_name(row_index), "row": int(row_index), "person": label, **details}


def _make_group_finding(dataset: LabeledDataset, row_indices: Array, **details: Any) -> Finding:
    file_names = list(map(dataset.get_file_name, row_indices))
    distinct_labels = list(dict.fromkeys(map(dataset.get_label, row_indices)))
    return {"images": file_names, "rows": row_indices.tolist(), "people": distinct_labels, **details}


def _round_score(score: float) -> float:
    return round(float(score), 3)
