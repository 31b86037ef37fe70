"""Scoring one trained matcher on one set of probes."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from bigface.errors import InputError
from bigface.evaluation.metrics import FALSE_POSITIVE_RATES, PairScoreHistogram, compute_open_set_curve, compute_roc
from bigface.evaluation.results import ProbeResults, SplitResult
from bigface.execution.budget import MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array, iter_slices
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery import Gallery
from bigface.recognition.match_config import MatchConfig
from bigface.recognition.matcher import Matcher
from bigface.search.shards import IndexShard, estimate_probe_bytes

_MAX_RANK = 20
_DIMENSION_STEP_COUNT = 8
_SCATTER_IDENTITY_COUNT = 10
_SCATTER_POINT_COUNT = 600
# The accuracy by dimension uses a sample of about this many mated probes.
_PROBE_SAMPLE_SIZE = 1000
# Above this number of probe-gallery pairs, the verification metrics use a sample of the probes, of at least that size.
_MAX_PAIR_COUNT = 10**8


def score_probes(
    matcher: Matcher,
    samples: FeatureDataset,
    labels: EncodedLabels,
    row_indices: Array,
    threshold: float | None,
    executor: Executor,
) -> SplitResult:
    """Search the gallery of ``matcher`` for the probes ``samples``, and compute the metrics of the split.

    ``row_indices`` are the rows of the probes in their dataset. A ``threshold`` of None accepts every probe.
    """
    gallery = matcher.get_search_gallery(executor)
    true_keys = labels.hash_classes()[labels.indices]
    mated_mask = np.isin(true_keys, gallery.labels.hash_classes())
    if not mated_mask.any():
        raise InputError("No probe has a label that is in the gallery. Check that both sets spell their labels alike.")
    max_step = max(1, mated_mask.sum() // _PROBE_SAMPLE_SIZE)
    dimension_sample_mask = mated_mask & _sample_probes(mated_mask, max_step)
    pair_step = min(max_step, math.ceil(len(true_keys) * len(gallery) / _MAX_PAIR_COUNT))
    pair_sample_mask = _sample_probes(mated_mask, pair_step)
    dimensions = _list_dimension_steps(matcher.encoder.dimension)
    max_rank = min(_MAX_RANK, gallery.identity_count)
    search_executor = executor.with_reserved_bytes(min(gallery.resident_bytes, executor.budget.gallery_bytes))
    scorer = _GalleryScorer(gallery, matcher.match_config, search_executor)

    batch_results = []
    mate_ranks = np.zeros(len(true_keys), int)
    correct_counts_by_dimension = np.zeros(len(dimensions))
    pair_counts = np.zeros((), np.int64)
    distance_scale = 0.0
    start = 0
    for _, probes, search_result in matcher.search_batches(samples, 1, executor):
        row_slice = slice(start, start + len(probes))
        start = row_slice.stop
        probe_keys = true_keys[row_slice]
        best_keys = search_result.label_keys[:, 0]
        batch_results.append((best_keys, search_result.scores[:, 0], probes[:, :2].copy()))

        # Only the probes that fail at rank 1 need a longer candidate list.
        error_indices = np.flatnonzero(mated_mask[row_slice] & (best_keys != probe_keys))
        mate_ranks[row_slice][error_indices] = scorer.find_mate_ranks(probes, probe_keys, error_indices, max_rank)

        sample_mask = dimension_sample_mask[row_slice]
        if sample_mask.any():
            keys_by_dimension = [scorer.predict_truncated(probes[sample_mask], size) for size in dimensions[:-1]]
            keys_by_dimension.append(best_keys[sample_mask])
            correct_counts_by_dimension += np.sum(keys_by_dimension == probe_keys[sample_mask], axis=1)

        sample_mask = pair_sample_mask[row_slice]
        if sample_mask.any():
            distance_scale = distance_scale or _estimate_distance_scale(probes)
            pair_counts = pair_counts + scorer.count_pairs(probes[sample_mask], probe_keys[sample_mask], distance_scale)
    predicted_keys, best_scores, points = map(np.concatenate, zip(*batch_results, strict=True))

    accepted_mask = np.ones(len(best_scores), bool) if threshold is None else best_scores > threshold
    correct_mask = predicted_keys == true_keys
    cmc = np.cumsum(np.bincount(mate_ranks[mated_mask], minlength=max_rank)[:max_rank]) / mated_mask.sum()
    accuracies_by_dimension = correct_counts_by_dimension / dimension_sample_mask.sum()
    result = SplitResult(
        metrics={f"rank{rank}": float(cmc[:rank][-1]) for rank in (1, 5, 10)},
        probe_results=ProbeResults(row_indices, mated_mask, correct_mask, accepted_mask, predicted_keys, best_scores),
        cmc=cmc,
        by_dimension=dict(zip(dimensions, accuracies_by_dimension.tolist(), strict=True)),
        scatter_points=_select_scatter_points(points, labels, mated_mask),
    )
    _add_verification_metrics(result, np.asarray(pair_counts))
    if not mated_mask.all():
        # An infinite threshold means that none could be estimated.
        _add_open_set_metrics(result, has_threshold=threshold not in (None, math.inf))
    return result


@dataclass(frozen=True)
class _GalleryScorer:
    """The searches beyond rank 1. ``probes`` are embeddings, and ``probe_keys`` their true label keys."""

    gallery: Gallery
    match_config: MatchConfig
    executor: Executor

    def find_mate_ranks(self, probes: Array, probe_keys: Array, probe_indices: Array, max_rank: int) -> Array:
        """Return the 0-based rank of the true identity for each of ``probe_indices``, capped at ``max_rank``."""
        budget = self.executor.budget
        probe_bytes = budget.thread_count * estimate_probe_bytes(probes.shape[1], max_rank)
        batch_size = max(1, int(budget.probe_bytes // probe_bytes))
        ranks = np.zeros(len(probe_indices), int)
        for batch_slice in iter_slices(len(probe_indices), batch_size):
            batch_indices = probe_indices[batch_slice]
            candidate_keys = self.match_config.rank_identities(
                self.gallery.index_shards, probes[batch_indices], max_rank, self.executor
            ).label_keys
            mate_mask = candidate_keys == probe_keys[batch_indices, None]
            ranks[batch_slice] = np.where(mate_mask.any(axis=1), mate_mask.argmax(axis=1), max_rank)
        return ranks

    def predict_truncated(self, probes: Array, dimension: int) -> Array:
        """Return the label key of each probe's best candidate, using only the first ``dimension`` columns."""
        truncate = partial(_take_first_columns, dimension)
        shards = [
            IndexShard(shard.matrix.map_blocks(truncate, dimension, shard.matrix.dtype), shard.label_keys, False)
            for shard in self.gallery.index_shards
        ]
        return self.match_config.rank_identities(shards, truncate(probes), 1, self.executor).label_keys[:, 0]

    def count_pairs(self, probes: Array, probe_keys: Array, distance_scale: float) -> Array:
        """Return `PairScoreHistogram.counts` for the pairs of ``probes`` with every gallery row."""
        create_histogram = partial(PairScoreHistogram, probes, probe_keys, self.match_config.metric, distance_scale)
        requirement = MemoryRequirement(
            thread_bytes=PairScoreHistogram.estimate_working_bytes(len(probes), len(self.gallery)),
            row_bytes=8 * probes.shape[1],
            shared_bytes=4 * probes.nbytes,
        )

        def count_shard_pairs(shard: IndexShard) -> Array:
            executor = self.executor.select_for_data(shard.matrix)
            return executor.reduce_blocks(
                shard.matrix, create_histogram, requirement, "Scoring pairs", shard.label_keys
            ).counts

        return reduce(np.add, map(count_shard_pairs, self.gallery.index_shards))


def _take_first_columns(column_count: int, block: Array) -> Array:
    return np.ascontiguousarray(block[:, :column_count])


def _sample_probes(mated_mask: Array, step: int) -> Array:
    """Return a mask of every ``step``-th mated probe and every ``step``-th non-mated probe."""
    return np.where(mated_mask, mated_mask.cumsum() - 1, (~mated_mask).cumsum()) % step == 0


def _list_dimension_steps(dimension: int) -> list[int]:
    """Return distinct, geometrically spaced integers from 2 to ``dimension``."""
    return np.unique(np.geomspace(min(2, dimension), dimension, _DIMENSION_STEP_COUNT).round().astype(int)).tolist()


def _estimate_distance_scale(probes: Array) -> float:
    """Return a positive, typical Euclidean distance between ``probes``."""
    return float(np.linalg.norm(probes.std(axis=0))) or float(np.abs(probes).max()) or 1.0


def _select_scatter_points(points: Array, labels: EncodedLabels, mated_mask: Array) -> dict[object, Array]:
    """Return the first rows of ``points``, of shape (n_probes, 2), for each of the first enrolled identities."""
    class_indices = np.unique(labels.indices[mated_mask])[:_SCATTER_IDENTITY_COUNT]
    max_point_count = _SCATTER_POINT_COUNT // len(class_indices)
    return {labels.classes.item(index): points[labels.indices == index][:max_point_count] for index in class_indices}


def _add_verification_metrics(result: SplitResult, pair_counts: Array) -> None:
    """Add the ROC, EER, AUC and true accept rates to ``result``, if there are mated and non-mated pairs."""
    curve = compute_roc(pair_counts)
    if curve is None:
        return
    result.roc = curve.get_true_positive_rate(FALSE_POSITIVE_RATES)
    result.metrics |= {"eer": curve.compute_equal_error_rate(), "auc": curve.compute_area()}
    result.metrics |= {f"tar_at_far_{fmr}": float(curve.get_true_positive_rate(fmr)) for fmr in (0.01, 0.001)}


def _add_open_set_metrics(result: SplitResult, has_threshold: bool) -> None:
    """Add the TPIR at fixed FPIRs to ``result`` and, if ``has_threshold``, both rates at the model's threshold."""
    probe_results = result.probe_results
    curve = compute_open_set_curve(probe_results.scores, ~probe_results.mated_mask, probe_results.correct_mask)
    result.open_set = curve.get_true_positive_rate(FALSE_POSITIVE_RATES)
    result.metrics |= {f"detected_at_far_{fpir}": float(curve.get_true_positive_rate(fpir)) for fpir in (0.05, 0.01)}
    if has_threshold:
        for metric in ("strangers_admitted", "members_named"):
            trial_mask, success_mask = probe_results.get_metric_masks(metric)
            result.metrics[metric] = float(success_mask[trial_mask].mean())
