"""The HTML report of an evaluation or a comparison."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bigface.errors import BudgetError, InputError
from bigface.estimators.kernel import KernelSubspaceTransformer
from bigface.estimators.pca import Eigenfaces
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.evaluation.results import METRIC_DESCRIPTIONS, EvaluationResult, IdentityErrors, list_compared_metrics
from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array
from bigface.photos.features import is_image_shape
from bigface.reports.rendering import render_thumbnail, render_thumbnails, write_page
from bigface.reports.verdict import build_verdict, format_metric, iter_recommendations
from bigface.storage.addresses import PathLike

_MAX_PLOTTED_RESULTS = 6
_MAX_IDENTITY_CARDS = 9
_MAX_ERROR_CARDS = 8
_IMAGES_PER_STRIP = 8
# The sample on which the pixel models of the strips are fitted.
_MAX_SAMPLE_IMAGES = 400
_MAX_SAMPLE_IDENTITIES = 100


class _IdentityCard(NamedTuple):
    """An identity with a high error rate. A thumbnail is a data URL, or None if the samples are not images."""

    errors: IdentityErrors
    true_thumbnail: str | None
    predicted_thumbnail: str | None


class _ErrorCard(NamedTuple):
    """A misidentified probe, with an example image of its true and of its predicted identity."""

    file_name: str
    score: float
    true_label: Any
    predicted_label: Any
    probe_thumbnail: str | None
    true_thumbnail: str | None
    predicted_thumbnail: str | None


def write_evaluation_report(results: Sequence[EvaluationResult], path: PathLike) -> None:
    """Write a page with a table of all ``results``, the curves of the best six, and the details of the best one."""
    results = sorted(results, key=lambda result: -result.mean["rank1"])
    best_result = results[0]
    plotted_results = results[:_MAX_PLOTTED_RESULTS]
    executor = Executor.from_memory_limit(best_result.memory)
    open_set_result = best_result.open_set_result
    # Matplotlib is imported after the open-set training above, which may need the memory.
    from bigface.reports.charts import render_charts

    has_images = is_image_shape(best_result.dataset.samples.matrix.shape)
    write_page(
        "evaluation.html",
        path,
        results=results,
        best_result=best_result,
        open_set_result=open_set_result,
        verdict=build_verdict(results),
        recommendations=list(iter_recommendations(best_result)),
        format_metric=format_metric,
        metric_descriptions=METRIC_DESCRIPTIONS,
        compared_metrics=list_compared_metrics(results),
        plotted_count=len(plotted_results),
        charts=render_charts(plotted_results, open_set_result),
        image_strips=_render_image_strips(best_result, executor) if has_images else {},
        identity_cards=_build_identity_cards(best_result, executor),
        error_cards=_build_error_cards(best_result, executor),
    )


def _build_identity_cards(result: EvaluationResult, executor: Executor) -> list[_IdentityCard]:
    """Return a card for each of the identities with the highest error rates."""
    return [
        _IdentityCard(
            errors,
            true_thumbnail=_render_identity_thumbnail(result.dataset, errors.person, executor),
            predicted_thumbnail=_render_identity_thumbnail(result.dataset, errors.taken_for, executor),
        )
        for errors in result.worst_people(_MAX_IDENTITY_CARDS)
    ]


def _build_error_cards(result: EvaluationResult, executor: Executor) -> list[_ErrorCard]:
    """Return a card for each of the rank-1 errors with the highest scores, with each probe at most once."""
    probe_results = result.probe_results
    error_indices = np.flatnonzero(probe_results.error_mask)
    error_indices = error_indices[np.argsort(-probe_results.scores[error_indices], kind="stable")]
    first_occurrences = np.unique(probe_results.row_indices[error_indices], return_index=True)[1]
    error_indices = error_indices[np.sort(first_occurrences)[:_MAX_ERROR_CARDS]]

    probe_rows = probe_results.row_indices[error_indices].tolist()
    scores = probe_results.scores[error_indices]
    predicted_labels = result.dataset.find_labels_by_key(probe_results.predicted_keys[error_indices])
    probe_thumbnails = render_thumbnails(result.probe_dataset, probe_rows, executor)
    cards = []
    for row_index, score, predicted_label in zip(probe_rows, scores, predicted_labels, strict=True):
        true_label = result.probe_dataset.get_label(row_index)
        card = _ErrorCard(
            file_name=result.probe_dataset.get_file_name(row_index),
            score=score,
            true_label=true_label,
            predicted_label=predicted_label,
            probe_thumbnail=probe_thumbnails.get(row_index),
            true_thumbnail=_render_identity_thumbnail(result.dataset, true_label, executor, avoided_row=row_index),
            predicted_thumbnail=_render_identity_thumbnail(result.dataset, predicted_label, executor),
        )
        cards.append(card)
    return cards


def _render_identity_thumbnail(
    dataset: LabeledDataset, label: Any, executor: Executor, avoided_row: int = -1
) -> str | None:
    """Return the data URL of the first image of ``label``, or of its last if the first is ``avoided_row``."""
    row_indices = dataset.find_rows(label)
    row_index = int(row_indices[-1] if row_indices[0] == avoided_row else row_indices[0])
    return render_thumbnails(dataset, [row_index], executor).get(row_index)


def _render_image_strips(result: EvaluationResult, executor: Executor) -> dict[str, list[tuple[str, str]]]:
    """Return the captions and data URLs of the mean face, basis faces and reconstructions, by the strip's title.

    These need models of the pixels, which are fitted here on a sample.
    """
    matrix = result.dataset.samples.matrix
    sample_rows = _select_sample_rows(result.dataset, executor)
    images = executor.load_array(matrix.take_rows(sample_rows), "Reading images")
    method = result.options.resolve_method()

    pca = Eigenfaces(None).fit(images)
    eigenfaces = enumerate(pca.components_[: _IMAGES_PER_STRIP - 1], 1)
    strips = {"The mean face, and the first eigenfaces": [("mean", pca.mean_), *eigenfaces]}
    if not isinstance(method, str | KernelSubspaceTransformer | Eigenfaces):
        with suppress(InputError, BudgetError):  # The sample has too few identities, or too many pixels.
            basis = method.fit(images, result.dataset.labels.indices[sample_rows]).components_
            strips[f"Basis faces of {type(method).__name__} on pixels"] = list(enumerate(basis[:_IMAGES_PER_STRIP], 1))
    coefficients = pca.transform(images[:1])[0]
    component_counts = np.unique(np.geomspace(1, len(coefficients), _IMAGES_PER_STRIP - 1).round().astype(int))
    reconstructions = [
        (count, pca.mean_ + coefficients[:count] @ pca.components_[:count]) for count in component_counts
    ]
    strips["One face, rebuilt from more and more eigenfaces"] = [*reconstructions, ("original", images[0])]
    return {
        title: [(str(caption), render_thumbnail(pixels.reshape(matrix.shape))) for caption, pixels in strip]
        for title, strip in strips.items()
    }


def _select_sample_rows(dataset: LabeledDataset, executor: Executor) -> Array:
    """Return equally many rows of each of the first identities, within the memory budget for inspection."""
    labels = dataset.labels
    candidate_rows = np.flatnonzero(labels.indices < _MAX_SAMPLE_IDENTITIES)
    row_bytes = 8 * dataset.samples.matrix.feature_count
    max_row_count = min(_MAX_SAMPLE_IMAGES, int(executor.budget.inspection_bytes / row_bytes))
    rows_per_identity = max(2, max_row_count // min(_MAX_SAMPLE_IDENTITIES, len(labels.classes)))
    sample_indices = labels.take_rows(candidate_rows).sample_per_class(rows_per_identity)
    return candidate_rows[sample_indices][: max(max_row_count, 4)]
