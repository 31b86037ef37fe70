"""Verification accuracy on a list of pairs, by the 10-fold protocol of Labeled Faces in the Wild."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigface import progress
from bigface.evaluation.configs import EvaluationConfig, FeatureCache
from bigface.evaluation.labeled_dataset import LabeledDataset, LabeledInput
from bigface.evaluation.metrics import compute_open_set_curve, find_best_threshold
from bigface.evaluation.pair_lists import read_pairs
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, iter_slices
from bigface.recognition.encoder import iter_concatenated_blocks
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.trainer import fit_model
from bigface.recognition.training.training_config import resolve_main_feature
from bigface.search.metrics import Metric, resolve_metric
from bigface.storage.addresses import PathLike, resolve_location


@dataclass(frozen=True)
class PairsEvaluation:
    """The result of `evaluate_pairs`.

    Parameters
    ----------
    name : str
        The name of the recognizer's method.
    features : str
        The features that were used, joined by ``" + "``.
    learnt : bool
        False if no fold was trained, so that the features were compared directly.
    same : ndarray of bool, shape (n_pairs,)
        Which pairs are mated.
    folds : ndarray of int, shape (n_pairs,)
        The fold of each pair.
    scores : ndarray of shape (n_pairs,)
        The score of each pair, by the model of its fold.
    thresholds : ndarray of shape (n_folds,)
        The threshold of each fold, which maximizes the accuracy on the other folds.
    """

    name: str
    features: str
    learnt: bool
    same: Array
    folds: Array
    scores: Array
    thresholds: Array

    @property
    def accuracies(self) -> Array:
        """The accuracy of each fold, of shape (n_folds,)."""
        correct_mask = (self.scores > self.thresholds[self.folds]) == self.same
        return np.bincount(self.folds, correct_mask) / np.bincount(self.folds)

    @property
    def accuracy(self) -> float:
        """The mean accuracy over the folds."""
        return float(self.accuracies.mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `accuracy`."""
        return float(self.accuracies.std(ddof=1) / np.sqrt(len(self.thresholds)))

    def to_json(self) -> dict[str, Any]:
        """Return the object that ``bigface evaluate --pairs --json`` prints.

        Returns
        -------
        dict
            The accuracy and threshold of each fold, and ``accuracy``, ``standard_error``, ``eer`` and ``auc``.
        """
        # Each fold has its own model, so the scores are pooled as margins over their fold's threshold.
        margins = self.scores - self.thresholds[self.folds]
        curve = compute_open_set_curve(margins, ~self.same, self.same)
        return {
            "name": self.name,
            "features": self.features,
            "learnt": self.learnt,
            "pairs": len(self.same),
            "folds": len(self.thresholds),
            "accuracy": self.accuracy,
            "standard_error": self.standard_error,
            "eer": curve.compute_equal_error_rate(),
            "auc": curve.compute_area(),
            "by_fold": self.accuracies.tolist(),
            "thresholds": self.thresholds.tolist(),
        }

    def __repr__(self) -> str:
        return f"PairsEvaluation({self.name}; accuracy {self.accuracy:.2%} +- {self.standard_error:.2%})"


class _FoldEmbeddings(NamedTuple):
    matrices: list[LazyMatrix]
    """The embeddings of all rows are the column-wise concatenation of these."""
    metric: Metric
    feature_names: tuple[str, ...]
    is_trained: bool


def evaluate_pairs(
    faces: LabeledInput, pairs: PathLike, recognizer: Any = "auto", *, encoding: str = "utf-8", memory: Memory = None
) -> PairsEvaluation:
    """Measure verification accuracy on a list of pairs, such as LFW's ``pairs.txt``.

    For each fold, the recognizer is trained only on the identities that occur in none of the fold's pairs, and the
    threshold is the most accurate one on the pairs of the other folds.

    Parameters
    ----------
    faces : FaceSet or tuple (FaceSet, y)
        The labeled samples. They must have file names, whose last number identifies an image in ``pairs``.
    pairs : path or s3:// address
        A text file, with ``name 1 2`` for a mated pair and ``name 1 other 2`` for a non-mated pair.
    recognizer : Recognizer, estimator or str, default="auto"
        A `Recognizer`, or the ``method`` of an otherwise default one. It is not modified.
    encoding : str, default="utf-8"
        The encoding of ``pairs``.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    PairsEvaluation
        The score of each pair, and the accuracy with its standard error.
    """
    dataset = LabeledDataset.from_input(faces)
    config = EvaluationConfig.from_recognizer(recognizer, memory)
    pair_rows, mated_mask, fold_indices = read_pairs(resolve_location(pairs), dataset, encoding)
    samples, executor = FeatureCache(dataset).get_samples(config)
    options = replace(config.options, false_accept=None)
    fold_count = fold_indices.max() + 1

    scores = np.empty(len(pair_rows))
    thresholds = np.empty(fold_count)
    feature_names: dict[str, None] = {}
    is_trained = False
    with progress.track_progress(f"Evaluating {config.name}", fold_count) as advance, progress.install_listener(None):
        for fold_index in range(fold_count):
            test_mask = fold_indices == fold_index
            embeddings = _embed_for_fold(options, samples, dataset.labels, pair_rows[test_mask], executor)
            fold_scores = _score_pairs(embeddings.matrices, embeddings.metric, pair_rows, executor)
            scores[test_mask] = fold_scores[test_mask]
            thresholds[fold_index] = find_best_threshold(fold_scores[~test_mask], mated_mask[~test_mask])
            feature_names |= dict.fromkeys(embeddings.feature_names)
            is_trained |= embeddings.is_trained
            advance(1)
    features = " + ".join(feature_names)
    return PairsEvaluation(config.name, features, is_trained, mated_mask, fold_indices, scores, thresholds)


def _embed_for_fold(
    options: RecognizerOptions, samples: FeatureDataset, labels: EncodedLabels, test_rows: Array, executor: Executor
) -> _FoldEmbeddings:
    """Embed all ``samples`` lazily, with a model that is trained without the identities of ``test_rows``.

    If the method is ``"none"``, or fewer than two training identities have two images, return the main feature.
    """
    train_rows = np.flatnonzero(~np.isin(labels.indices, labels.indices[test_rows]))
    train_labels = labels.take_rows(train_rows)
    if options.resolve_method() != "none" and np.count_nonzero(train_labels.count_rows_per_class() > 1) > 1:
        matcher = fit_model(options, samples.take_rows(train_rows), train_labels, executor).matcher
        matrices = matcher.embed_samples(samples)
        return _FoldEmbeddings(matrices, matcher.match_config.metric, matcher.input_spec.feature_names, is_trained=True)
    feature_name = resolve_main_feature(options.features, samples)
    features = samples.get_features(feature_name)
    metric = resolve_metric(options.metric, features.feature_count)
    return _FoldEmbeddings([features], metric, (feature_name,), is_trained=False)


def _score_pairs(matrices: list[LazyMatrix], metric: Metric, pair_rows: Array, executor: Executor) -> Array:
    """Return the score of each of ``pair_rows``, of shape (n_pairs, 2), in the concatenation of ``matrices``."""
    pair_bytes = 40 * sum(matrix.feature_count for matrix in matrices)
    batch_size = max(1, int(executor.budget.cache_bytes // pair_bytes))
    score_batches = []
    for pair_slice in iter_slices(len(pair_rows), batch_size):
        row_indices, inverse = np.unique(pair_rows[pair_slice], return_inverse=True)
        selected_matrices = [matrix.take_rows(row_indices) for matrix in matrices]
        embeddings = np.concatenate(list(iter_concatenated_blocks(selected_matrices, executor, "Embedding")))
        score_batches.append(metric.score_pairs(*embeddings[inverse.reshape(-1, 2).T]))
    return np.concatenate(score_batches)
