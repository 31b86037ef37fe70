"""The verdict on an evaluation and the recommendations, as sentences for the terminal and the HTML report."""

from collections.abc import Iterator, Sequence

import numpy as np

from bigface.evaluation.display import format_percent
from bigface.evaluation.results import EvaluationResult
from bigface.photos.features import is_image_shape

# The minimum score of each grade, in decreasing order.
_GRADES = (
    (0.99, "Reliable on photos like these."),
    (0.95, "Good, but expect mistakes."),
    (0.8, "Too many mistakes to use without a person checking."),
    (0, "Not usable as it is."),
)
_RECOMMENDED_TRAIN_COUNT = 5
_MAX_INTERVAL_WIDTH = 0.05


def format_metric(result: EvaluationResult, metric: str) -> str:
    """Return the mean and the 95% interval of ``metric``, in percent."""
    lower_bound, upper_bound = map(format_percent, result.interval[metric])
    return f"{format_percent(result.mean[metric])} (95% interval {lower_bound} to {upper_bound})"


def select_best_result(results: Sequence[EvaluationResult]) -> EvaluationResult:
    """Return the first result with the highest rank-1 accuracy."""
    return max(results, key=lambda result: result.mean["rank1"])


def build_verdict(results: Sequence[EvaluationResult]) -> list[str]:
    """Return the grade of the best of ``results``, followed by the sentences that justify it.

    The graded score is the minimum of the rank-1 accuracy, the TPIR, and 1 - FPIR with an allowance for the target.
    """
    best_result = select_best_result(results)
    open_set_result = best_result.open_set_result
    score = best_result.mean["rank1"]
    accuracy_text = format_metric(best_result, "rank1")
    sentences = [f"With {best_result.name}, the best match is the right person for {accuracy_text} of test images."]
    if open_set_result and "strangers_admitted" in open_set_result.mean:
        tpir = open_set_result.mean["members_named"]
        fpir = open_set_result.mean["strangers_admitted"]
        sentences.append(
            f"At its threshold it names {format_percent(tpir)} of members, "
            f"and admits {format_percent(fpir)} of strangers."
        )
        # An FPIR of up to twice the requested false_accept is not penalized.
        score = min(score, tpir, 1 - fpir + 2 * (best_result.options.false_accept or 0))
    lower_bound = best_result.interval["rank1"][0]
    tied_results = [result for result in results if result is not best_result and result.mean["rank1"] >= lower_bound]
    if tied_results:
        tied_text = tied_results[0].name if len(tied_results) == 1 else f"{len(tied_results)} of the others"
        sentences.append(f"That interval also holds the result of {tied_text}.")
    grade = next(text for min_score, text in _GRADES if score >= min_score)
    return [grade, *sentences]


def iter_recommendations(result: EvaluationResult) -> Iterator[str]:
    """Yield each recommendation that applies to ``result``, for improving the model or the measurement."""
    splitter = result.splitter
    error_rate = 1 - result.mean["rank1"]
    open_set_result = result.open_set_result
    if error_rate > 0.01 and is_image_shape(result.dataset.samples.matrix.shape) and "network" not in result.features:
        yield "A face network usually makes far fewer mistakes: ingest with --faces detect, and keep --features auto."
    if error_rate > 0.01 and splitter.is_by_count and splitter.train_count_per_identity < _RECOMMENDED_TRAIN_COUNT:
        yield (
            f"Training had only {splitter.train_count_per_identity} of each person's photos. "
            f"Aim for {_RECOMMENDED_TRAIN_COUNT} varied ones or more."
        )
    if error_rate and _has_concentrated_errors(result):
        yield "Most mistakes fall on a few people. Look for wrong labels and bad photos with: bigface audit STORE."
    if open_set_result and "strangers_admitted" in open_set_result.mean:
        target_fpir = result.options.false_accept or 1
        if open_set_result.interval["strangers_admitted"][0] > target_fpir:
            yield f"More strangers get a name than the {target_fpir:.2%} that was asked for. Lower --false-accept."
        elif open_set_result.mean["members_named"] < open_set_result.mean["rank1"] - 0.1:
            yield "The threshold turns many members away. Add photos of them, or raise --false-accept if you can."
    if np.ptp(result.interval["rank1"]) > _MAX_INTERVAL_WIDTH:
        yield "The interval is wide. Only more people and more photos can narrow it; more repeats cannot."
    if splitter.is_by_count or splitter.options.folds:
        yield (
            "A random split flatters photos that come from one sitting. Before you rely on it, test on another day "
            "or camera, with --group, --split or --probes."
        )


def _has_concentrated_errors(result: EvaluationResult) -> bool:
    """Return whether a tenth of the identities, and at most 10, account for more than half of the rank-1 errors."""
    identity_count = len(result.probe_dataset.labels.classes)
    worst_identities = result.worst_people(min(10, identity_count // 10))
    return sum(errors.wrong for errors in worst_identities) > int(result.probe_results.error_mask.sum()) / 2
