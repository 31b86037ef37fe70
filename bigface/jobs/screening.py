"""Testing the labels of new and relabeled rows against the trusted rows, before a model is trained on them."""

from dataclasses import dataclass, replace

import numpy as np

from bigface.dataset.row_metadata import CONTENT_HASH, is_in_sorted
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.jobs.baseline import Baseline
from bigface.jobs.dataset_snapshot import DatasetSnapshot, find_indices
from bigface.jobs.holdout_split import find_group_representatives, limit_rows_per_identity, sample_whole_identities
from bigface.jobs.label_errors import ScoreModel, select_suspects
from bigface.jobs.quarantine import Quarantine
from bigface.linalg.blocks import Array, Block, iter_slices, iter_tile_slices, to_dense
from bigface.linalg.near_duplicates import MAX_SKETCH_WIDTH, sketch_rows
from bigface.linalg.norms import normalize_rows
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.trainer import fit_model
from bigface.recognition.training.training_config import resolve_main_feature

_REFERENCE_COUNT = 8
_MAX_CONTROL_ROWS = 2000
_MAX_TRAINING_ROWS = 1500
# For wider features the default method keeps only the directions that separate its training identities.
_MAX_FEATURE_COUNT = 4096
# A log likelihood ratio that no impostor evidence outweighs.
_CLEAR_MATCH_EVIDENCE = -12
# The log likelihood ratio that is added for an image that was trusted under another label.
_RELABELED_EVIDENCE = np.log(10)


def find_suspects(
    snapshot: DatasetSnapshot, baseline: Baseline, quarantined_mask: Array, executor: Executor
) -> Quarantine:
    """Return the pending rows that are probably mislabeled. ``quarantined_mask`` is the previous run's result."""
    label_indices = snapshot.labels.indices
    trusted_mask = baseline.diff.trusted_mask
    pending_indices = np.flatnonzero(baseline.diff.pending_mask)
    trusted_indices = limit_rows_per_identity(snapshot, np.flatnonzero(trusted_mask), _REFERENCE_COUNT)
    # The extra element maps the label index -1 to the row index -1.
    trusted_row_by_label = np.full(len(snapshot.labels.classes) + 1, -1)
    trusted_row_by_label[label_indices[trusted_indices]] = trusted_indices
    new_identity_mask = trusted_row_by_label[label_indices[pending_indices]] < 0
    # A new identity has no trusted rows, so its rows are tested against each other.
    reference_indices = np.union1d(
        trusted_indices, limit_rows_per_identity(snapshot, pending_indices[new_identity_mask], _REFERENCE_COUNT)
    )

    distinct_indices, control_indices, excluded_indices = _select_controls(snapshot, trusted_indices, executor)
    has_two_identities = np.count_nonzero(trusted_row_by_label >= 0) > 1
    training_indices = np.setdiff1d(trusted_indices if has_two_identities else reference_indices, excluded_indices)
    training_indices = sample_whole_identities(snapshot, training_indices, _MAX_TRAINING_ROWS)
    embeddings = _fit_embeddings(snapshot, training_indices, executor)
    executor = executor.with_reserved_bytes(embeddings.stage_bytes)
    trusted_references = ReferenceSet(embeddings, label_indices, trusted_indices, executor)
    distinct_references = replace(trusted_references, row_indices=distinct_indices)
    all_references = replace(trusted_references, row_indices=reference_indices)
    score_model = _fit_score_model(baseline, trusted_references, distinct_references, control_indices)
    pending_labels = label_indices[pending_indices]
    claimed_scores = all_references.score_probes(pending_indices, pending_labels)
    mismatch_evidence = score_model.compute_mismatch_evidence(claimed_scores)

    # A search is the costly step, and cannot change the result for a row that clearly matches a trusted identity.
    searched_mask = new_identity_mask | ~(mismatch_evidence < _CLEAR_MATCH_EVIDENCE)
    impostor_labels = np.full(len(pending_indices), -1)
    impostor_labels[searched_mask] = baseline.find_nearest_impostors(pending_indices[searched_mask], executor)
    impostor_scores = trusted_references.score_probes(pending_indices, impostor_labels)
    log_ratios = score_model.compute_log_ratios(claimed_scores, impostor_scores, pending_labels, new_identity_mask)
    lookalike_mask = score_model.compute_impostor_evidence(impostor_scores) > 0
    lookalike_indices = np.where(lookalike_mask, trusted_row_by_label[impostor_labels], -1)

    log_ratios[baseline.diff.relabeled_mask[pending_indices]] += _RELABELED_EVIDENCE
    original_indices = _find_originals(snapshot, pending_indices, trusted_mask)
    log_ratios[original_indices >= 0] = np.inf
    lookalike_indices = np.where(original_indices >= 0, original_indices, lookalike_indices)
    suspect_mask = select_suspects(log_ratios, pending_labels, new_identity_mask, quarantined_mask[pending_indices])
    return Quarantine(pending_indices[suspect_mask], lookalike_indices[suspect_mask])


@dataclass(frozen=True)
class ReferenceSet:
    """The rows with which probes are compared."""

    embeddings: LazyMatrix
    """The unit vector of every row of the face set."""
    label_indices: Array
    """The label index of every row of the face set."""
    row_indices: Array
    """The reference rows: at most `_REFERENCE_COUNT` per label."""
    executor: Executor

    def score_probes(self, probe_indices: Array, target_labels: Array) -> Array:
        """Return the upper median of each probe's cosines to the references of its label index in ``target_labels``.

        The median ignores a minority of mislabeled references. A probe is never compared with itself. The score is NaN
        if the label index is -1 or has no references.
        """
        scores = np.full(len(probe_indices), np.nan, np.float32)
        order = np.argsort(target_labels, kind="stable")
        order = order[target_labels[order] >= 0]
        reference_indices = self.row_indices[np.argsort(self.label_indices[self.row_indices], kind="stable")]
        if not len(reference_indices):
            return scores
        reference_labels = self.label_indices[reference_indices]
        probe_bytes = (1 + _REFERENCE_COUNT) * (self.embeddings.row_bytes + 40)
        batch_size = max(1, int(self.executor.budget.cache_bytes // probe_bytes))
        for batch in iter_slices(len(order), batch_size):
            batch_probes = probe_indices[order[batch], None]
            batch_labels = target_labels[order[batch], None]
            positions = np.searchsorted(reference_labels, batch_labels) + np.arange(_REFERENCE_COUNT)
            valid_mask = positions < np.searchsorted(reference_labels, batch_labels, side="right")
            batch_references = np.where(valid_mask, reference_indices.take(positions, mode="clip"), batch_probes)
            scores[order[batch]] = self._compute_median_cosines(batch_probes, batch_references)
        return scores

    def _compute_median_cosines(self, probe_indices: Array, reference_indices: Array) -> Array:
        """Return the upper median cosine of each probe.

        ``probe_indices`` has shape (n_probes, 1). ``reference_indices`` has shape (n_probes, `_REFERENCE_COUNT`), and
        is padded with the probe's own index.
        """
        row_indices = np.union1d(probe_indices, reference_indices)
        block = self.executor.load_array(self.embeddings.take_rows(row_indices), "Checking labels")
        cosines = np.empty(reference_indices.shape, np.float32)
        for tile in iter_tile_slices(len(reference_indices), _REFERENCE_COUNT * block.shape[1]):
            probe_positions = np.searchsorted(row_indices, probe_indices[tile])
            reference_positions = np.searchsorted(row_indices, reference_indices[tile])
            cosines[tile] = np.vecdot(block[probe_positions], block[reference_positions])
        cosines[reference_indices == probe_indices] = np.nan
        reference_counts = np.count_nonzero(reference_indices != probe_indices, axis=1)
        return np.sort(cosines, axis=1)[np.arange(len(cosines)), reference_counts // 2]


def _select_controls(
    snapshot: DatasetSnapshot, trusted_indices: Array, executor: Executor
) -> tuple[Array, Array, Array]:
    """Return a sample of ``trusted_indices`` without near-duplicates, the controls in it, and all rows of their groups.

    Controls are trusted rows that are scored as if they were new, so their groups must be excluded from training.
    """
    sample_indices = sample_whole_identities(snapshot, trusted_indices, _MAX_CONTROL_ROWS, seed=1)
    representative_indices = find_group_representatives(snapshot, sample_indices, executor)
    distinct_indices = np.unique(representative_indices)
    hash_order = np.argsort(snapshot.row_hashes[distinct_indices, CONTENT_HASH])
    ranks = snapshot.labels.take_rows(distinct_indices).rank_within_class(hash_order)
    control_indices = distinct_indices[ranks % 4 == 1]
    return distinct_indices, control_indices, sample_indices[np.isin(representative_indices, control_indices)]


def _fit_embeddings(snapshot: DatasetSnapshot, training_indices: Array, executor: Executor) -> LazyMatrix:
    """Fit the default method on ``training_indices``, and return every row of the face set as a lazy unit vector.

    The current model is unsuitable: it has learned the former labels of moved rows, and may use any method.
    """
    samples = snapshot.samples
    feature = resolve_main_feature("auto", samples)
    if feature == "pixels" and samples.matrix.feature_count > _MAX_FEATURE_COUNT:
        samples = FeatureDataset(samples.matrix.map_blocks(sketch_rows, MAX_SKETCH_WIDTH, np.float32))
    embeddings = samples.get_features(feature)
    labels = snapshot.labels.take_rows(training_indices)
    if len(labels.classes) > 1:
        options = RecognizerOptions(false_accept=None, features=feature, metric="cosine", match="centre")
        model = fit_model(options, samples.take_rows(training_indices), labels, executor)
        embeddings = model.matcher.encoder.encode_matrix(embeddings)
    return embeddings.map_blocks(_normalize_rows, embeddings.feature_count, np.float32)


def _normalize_rows(block: Block) -> Array:
    return normalize_rows(to_dense(block).astype(np.float32))


def _fit_score_model(
    baseline: Baseline, trusted_references: ReferenceSet, distinct_references: ReferenceSet, control_indices: Array
) -> ScoreModel:
    """Estimate the score distributions of the controls against their own, a random, and the nearest other identity."""
    label_indices = trusted_references.label_indices
    mated_scores = distinct_references.score_probes(control_indices, label_indices[control_indices])
    # If no identity has two distinct rows there are no controls, but any row can be compared with other identities.
    probe_indices = control_indices if len(control_indices) else distinct_references.row_indices
    unique_labels = np.unique(label_indices[distinct_references.row_indices])
    random_labels = np.full(len(probe_indices), -1)
    if len(unique_labels) > 1:
        offsets = np.random.default_rng(0).integers(1, len(unique_labels), len(probe_indices))
        positions = np.searchsorted(unique_labels, label_indices[probe_indices])
        random_labels = unique_labels[(positions + offsets) % len(unique_labels)]
    impostor_labels = baseline.find_nearest_impostors(probe_indices, trusted_references.executor)
    scores = trusted_references.score_probes(np.tile(probe_indices, 2), np.append(random_labels, impostor_labels))
    non_mated_scores, impostor_scores = np.split(scores, 2)
    return ScoreModel.from_scores(mated_scores, non_mated_scores, impostor_scores)


def _find_originals(snapshot: DatasetSnapshot, pending_indices: Array, trusted_mask: Array) -> Array:
    """Return, for each pending row, a trusted row with the same content, or -1. It always has another label."""
    content_hashes = snapshot.row_hashes[:, CONTENT_HASH]
    pending_hashes = content_hashes[pending_indices]
    original_indices = np.flatnonzero(trusted_mask & is_in_sorted(content_hashes, np.sort(pending_hashes)))
    positions = find_indices(pending_hashes, content_hashes[original_indices])
    return np.append(original_indices, -1)[positions]
