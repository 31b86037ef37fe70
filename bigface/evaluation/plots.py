"""Matplotlib figures of evaluations and faces. They need no display.

A line is the mean over the splits, and its band is one standard deviation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr, ndtri

from bigface.evaluation.display import to_display_image, truncate_label
from bigface.evaluation.results import EvaluationResult
from bigface.linalg.blocks import Array

Evaluations = EvaluationResult | Sequence[EvaluationResult]

_PERCENT_FORMATTER = ticker.FuncFormatter(lambda fraction, _: f"{100 * fraction:.4g}%")
_DET_TICKS = (1e-4, 1e-3, 0.01, 0.05, 0.2, 0.5)
_MAX_LEGEND_LENGTH = 40


def cmc(evaluations: Evaluations) -> Figure:
    """Plot the cumulative match characteristic: the identification rate at each rank.

    Parameters
    ----------
    evaluations : Evaluation or sequence of Evaluation
        The results of `evaluate` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each evaluation that has this curve.
    """
    figure, axes = _plot_curves(evaluations, "cmc", "Rank", "Person found by this rank")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return figure


def roc(evaluations: Evaluations) -> Figure:
    """Plot the verification ROC: the true accept rate against the false accept rate of probe-gallery pairs.

    Parameters
    ----------
    evaluations : Evaluation or sequence of Evaluation
        The results of `evaluate` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each evaluation that has this curve.
    """
    return _plot_rate_curves(evaluations, "roc", "False accept rate", "True accept rate")


def open_set(evaluations: Evaluations) -> Figure:
    """Plot the true positive identification rate (TPIR) against the false positive identification rate (FPIR).

    Parameters
    ----------
    evaluations : Evaluation or sequence of Evaluation
        The results of `evaluate` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each evaluation that has this curve.
    """
    return _plot_rate_curves(evaluations, "open_set", "Strangers admitted", "Members named rightly")


def det(evaluations: Evaluations) -> Figure:
    """Plot the detection error tradeoff of verification, on normal-deviate axes.

    Parameters
    ----------
    evaluations : Evaluation or sequence of Evaluation
        The results of `evaluate` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each evaluation that has this curve.
    """
    figure, axes = _plot_curves(evaluations, "roc", "False accept rate", "False reject rate", lambda rates: 1 - rates)
    scale_functions = (lambda rates: ndtri(np.clip(rates, 1e-6, 1 - 1e-6)), ndtr)
    axes.set_xscale("function", functions=scale_functions)
    axes.set_yscale("function", functions=scale_functions)
    axes.set(xticks=_DET_TICKS, yticks=_DET_TICKS, xlim=(1e-4, 0.5), ylim=(1e-4, 0.8))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PERCENT_FORMATTER)
    return figure


def by_dimension(evaluations: Evaluations) -> Figure:
    """Plot the rank-1 accuracy against the number of leading dimensions of the embedding that are used.

    Parameters
    ----------
    evaluations : Evaluation or sequence of Evaluation
        The results of `evaluate` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each evaluation that has this curve.
    """
    figure, axes = _plot_curves(evaluations, "by_dimension", "Dimensions", "Rank-1 accuracy")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    return figure


def projection(evaluation: EvaluationResult) -> Figure:
    """Plot the first two embedding dimensions of the probes of up to 10 identities, in the first split.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `evaluate`.

    Returns
    -------
    matplotlib.figure.Figure
        A scatter plot with one color for each identity.
    """
    figure, axes = _create_axes("First dimension", "Second dimension")
    points_by_label = evaluation.splits[0].scatter_points
    handles = [axes.scatter(points[:, 0], points[:, -1], s=14) for points in points_by_label.values()]
    _add_legend(axes, handles, list(points_by_label), loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xticks=[], yticks=[])
    return figure


def faces(images: Sequence[Array] | Array, titles: Sequence[Any] = (), columns: int = 8) -> Figure:
    """Plot a grid of faces or basis faces.

    Parameters
    ----------
    images : array-like of shape (n_images, height, width) or (n_images, height, width, n_channels)
        An image that is not uint8 is scaled to its own range.
    titles : sequence, optional
        The titles of the first images.
    columns : int, default=8
        The number of images in a row of the grid.

    Returns
    -------
    matplotlib.figure.Figure
        One axes for each image.
    """
    column_count = min(columns, len(images))
    row_count = math.ceil(len(images) / column_count)
    height, width = images[0].shape[:2]
    figure = Figure((1.2 * column_count, row_count * (1.2 * height / width + 0.3)), layout="constrained")
    for index, image in enumerate(images):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.imshow(to_display_image(image), cmap="gray", vmin=0, vmax=255)
        axes.set_title(str(titles[index]) if index < len(titles) else "", fontsize=9, parse_math=False)
        axes.set_axis_off()
    return figure


def _create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _plot_curves(
    evaluations: Evaluations,
    curve_name: str,
    x_label: str,
    y_label: str,
    transform_y: Callable[[Array], Array] = np.asarray,
) -> tuple[Figure, Axes]:
    """Plot the mean and standard deviation of ``curves()[curve_name]`` for each evaluation that has that curve."""
    figure, axes = _create_axes(x_label, y_label)
    lines = []
    names = []
    for evaluation in [evaluations] if isinstance(evaluations, EvaluationResult) else evaluations:
        curve = evaluation.curves().get(curve_name)
        if curve is None:
            continue
        x = curve[0]
        y_by_split = transform_y(curve[1])
        mean = y_by_split.mean(axis=0)
        std = y_by_split.std(axis=0, ddof=min(1, len(y_by_split) - 1))
        lines += axes.plot(x, mean, marker="o" if len(x) <= 20 else "", markersize=3)
        axes.fill_between(x, (mean - std).clip(0), (mean + std).clip(max=1), alpha=0.15, linewidth=0)
        names.append(evaluation.name)
    axes.yaxis.set_major_formatter(_PERCENT_FORMATTER)
    axes.grid(alpha=0.3)
    if len(lines) > 1:
        _add_legend(axes, lines, names)
    return figure, axes


def _plot_rate_curves(evaluations: Evaluations, curve_name: str, x_label: str, y_label: str) -> Figure:
    """Plot curves whose x values are false positive rates, on a logarithmic axis."""
    figure, axes = _plot_curves(evaluations, curve_name, x_label, y_label)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(_PERCENT_FORMATTER)
    return figure


def _add_legend(axes: Axes, handles: Sequence[Any], labels: Sequence[Any], **legend_options: Any) -> None:
    """Add a legend that shows ``labels`` literally."""
    # Matplotlib would omit a label that starts with an underscore, and typeset text between dollar signs as math.
    legend = axes.legend(handles, ["."] * len(labels), frameon=False, fontsize=8, **legend_options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=truncate_label(str(label), _MAX_LEGEND_LENGTH), parse_math=False)
