"""Identification accuracy over the splits of a protocol: `evaluate` and `compare`."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from bigface import progress
from bigface.errors import BudgetError, InputError
from bigface.evaluation.configs import EvaluationConfig, FeatureCache, Recognizers, build_evaluation_configs
from bigface.evaluation.labeled_dataset import LabeledDataset, LabeledInput
from bigface.evaluation.options import ProtocolOptions
from bigface.evaluation.results import EvaluationResult, SplitResult
from bigface.evaluation.scoring import score_probes
from bigface.evaluation.splitter import Split, Splitter
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.trainer import fit_model
from bigface.recognition.updates import apply_update
from bigface.storage.addresses import PathLike

# The open-set run that a verdict adds to a closed-set evaluation.
_OPEN_SET_NON_MATED_FRACTION = 0.25
_OPEN_SET_MAX_REPEATS = 3
# The open-set run starts after the first results and a report's plotting libraries are in memory.
_REPORT_BYTES = 60_000_000


class Evaluation(EvaluationResult):
    """The result of `evaluate`: an `EvaluationResult` that can write its HTML report."""

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report. It contains face images.

        Parameters
        ----------
        path : path or s3:// address
            The file to write or replace.
        """
        from bigface.reports.evaluation_report import write_evaluation_report

        write_evaluation_report([self], path)


class _SplitRun(NamedTuple):
    result: SplitResult
    training_seconds: float
    feature_names: tuple[str, ...]
    """The features that the training selected."""


def evaluate(faces: LabeledInput, recognizer: Any = "auto", **protocol: Any) -> Evaluation:
    """Measure the identification and verification accuracy of one recognizer.

    Parameters
    ----------
    faces : FaceSet or tuple (X, y)
        The labeled samples: ``X`` of shape (n_samples, ...) and ``y`` of shape (n_samples,).
    recognizer : Recognizer, estimator or str, default="auto"
        A `Recognizer`, or the ``method`` of an otherwise default one. It is not modified.
    **protocol
        The keyword arguments of `compare`.

    Returns
    -------
    Evaluation
        The metrics of each split, with their ``mean``, ``spread`` and ``interval``.

    Examples
    --------
    >>> import bigface as bf
    >>> result = bf.evaluate(bf.synthetic_faces(20, 6), train_per_person=3, repeats=2)
    >>> len(result.splits), result.mean["rank1"] > 0.9
    (2, True)
    """
    return compare(faces, [recognizer], **protocol)[0]


def compare(
    faces: LabeledInput,
    recognizers: Recognizers,
    *,
    features: str | Iterable[str] | None = None,
    probes: LabeledInput | None = None,
    memory: Memory = None,
    **protocol: Any,
) -> list[Evaluation]:
    """Measure the accuracy of several recognizers on the same splits.

    Near-duplicates, such as bursts, video frames and copies, are never split between training and test.

    Parameters
    ----------
    faces : FaceSet or tuple (X, y)
        The labeled samples: ``X`` of shape (n_samples, ...) and ``y`` of shape (n_samples,).
    recognizers : list, dict from names, or "all"
        Each item is a `Recognizer`, or the ``method`` of an otherwise default one. None of them is modified.
    features : str or list of str, optional
        Evaluate each recognizer on each of these features.
    probes : FaceSet or tuple (X, y), optional
        Train on all of ``faces``, and test on these samples.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.
    **protocol
        The options under Other Parameters. ``train_per_person``, ``folds``, ``group``, ``split`` and ``probes`` are
        mutually exclusive.

    Returns
    -------
    list of Evaluation
        One result for each recognizer, and for each of ``features`` in turn.

    Other Parameters
    ----------------
    train_per_person : int, optional
        Train on this many random images of each identity, and test on the rest. This is the default protocol,
        with half of the median image count.
    folds : int, optional
        Cross-validate, with the images of each identity stratified over the folds.
    group : str or array-like of shape (n_samples,), optional
        Leave one group out. A string names a column of the face set.
    split : str or array-like of shape (n_samples,), optional
        A column, or the values, of ``train`` and ``test``. An empty value excludes an image.
    repeats : int, optional
        The number of random repetitions: by default 10 for ``train_per_person`` on up to 25,000 images, and else 1.
    strangers : float, default=0
        The fraction of identities that are excluded from the gallery. Their images are non-mated probes.
    unseen : float, default=0
        The fraction of identities that are excluded from training, and enrolled afterwards.
    min_photos : int, default=1
        Identities with fewer images are excluded.
    max_probes : int, default=20000
        A split with more probes is tested on a random sample of this size.
    seed : int, default=0
        The seed of the random splits.

    Examples
    --------
    >>> import bigface as bf
    >>> results = bf.compare(bf.synthetic_faces(20, 6), ["srda", "eigenfaces"], folds=2)
    >>> [result.name for result in results]
    ['srda', 'eigenfaces']
    """
    dataset = LabeledDataset.from_input(faces)
    protocol_options = ProtocolOptions(**protocol)
    probe_dataset = None if probes is None else LabeledDataset.from_input(probes)
    splitter = Splitter(protocol_options, dataset, probe_dataset)
    configs = build_evaluation_configs(recognizers, features, memory)
    feature_cache = FeatureCache(dataset)
    splitter = splitter.with_near_duplicates(*feature_cache.get_samples(configs[0]))
    results = []
    for config in configs:
        try:
            results.append(_evaluate_config(config, splitter, feature_cache))
        except (InputError, BudgetError) as error:
            # A failure of the first config points to the data or the protocol, so it is always raised.
            if not (config.is_optional and results):
                raise
            warnings.warn(f"{config.name} was skipped: {error}", stacklevel=2)
    return results


def _evaluate_config(config: EvaluationConfig, splitter: Splitter, feature_cache: FeatureCache) -> Evaluation:
    """Train and test ``config`` on every split."""
    samples, executor = feature_cache.get_samples(config)
    runs = []
    tested_count = 0
    available_count = 0
    with _track_splits(f"Evaluating {config.name}", len(splitter)) as advance:
        for split in splitter:
            runs.append(_run_split(config.options, splitter, samples, split, executor))
            tested_count += len(split.probe_rows)
            available_count += split.available_probe_count
            advance(1)
    feature_names = dict.fromkeys(name for run in runs for name in run.feature_names)
    return Evaluation(
        name=config.name,
        features=" + ".join(feature_names),
        splits=[run.result for run in runs],
        seconds=fmean(run.training_seconds for run in runs),
        untested_fraction=1 - tested_count / available_count,
        options=config.options,
        splitter=splitter,
        memory=config.memory,
        _evaluate_open_set=partial(_evaluate_open_set, config, splitter),
    )


@contextmanager
def _track_splits(description: str, split_count: int) -> Iterator[progress.Advance]:
    """Report progress in splits or, if ``split_count`` is 1, in the rows of each pass."""
    if split_count == 1:
        yield progress.discard_progress
        return
    with progress.track_progress(description, split_count) as advance, progress.install_listener(None):
        yield advance


def _evaluate_open_set(config: EvaluationConfig, splitter: Splitter) -> Evaluation:
    """Evaluate ``config`` again, with a fixed fraction of the identities excluded from the gallery."""
    repeats = min(len(splitter), _OPEN_SET_MAX_REPEATS) if splitter.is_by_count else 1
    options = replace(splitter.options, strangers=_OPEN_SET_NON_MATED_FRACTION, repeats=repeats)
    # A warning from this run would describe a smaller gallery than the user's.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        feature_cache = FeatureCache(splitter.dataset, _REPORT_BYTES)
        return _evaluate_config(config, replace(splitter, options=options), feature_cache)


def _run_split(
    options: RecognizerOptions, splitter: Splitter, samples: FeatureDataset, split: Split, executor: Executor
) -> _SplitRun:
    """Train on ``split.train_rows`` of ``samples``, enroll ``split.enroll_rows`` and score ``split.probe_rows``."""
    labels = splitter.dataset.labels
    probe_dataset = splitter.probe_dataset
    probe_labels = (probe_dataset or splitter.dataset).labels.take_rows(split.probe_rows)
    gallery_keys = labels.take_rows(np.append(split.train_rows, split.enroll_rows)).hash_classes()
    if np.isin(probe_labels.hash_classes(), gallery_keys).all():
        # Without non-mated probes no metric uses the threshold, so calibration is skipped.
        options = replace(options, false_accept=None)

    start_time = time.perf_counter()
    model = fit_model(options, samples.take_rows(split.train_rows), labels.take_rows(split.train_rows), executor)
    training_seconds = time.perf_counter() - start_time
    if len(split.enroll_rows):
        new_samples = samples.take_rows(split.enroll_rows)
        new_labels = labels.take_rows(split.enroll_rows)
        model = apply_update(model, lambda trained: trained.with_enrolled(new_samples, new_labels, executor), executor)

    matcher = model.matcher
    probe_source = matcher.input_spec.validate_samples(probe_dataset.samples) if probe_dataset else samples
    probes = probe_source.take_rows(split.probe_rows)
    result = score_probes(matcher, probes, probe_labels, split.probe_rows, matcher.get_threshold(options), executor)
    return _SplitRun(result, training_seconds, matcher.input_spec.feature_names)
