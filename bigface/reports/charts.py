"""The charts of an evaluation report, as SVG data URLs."""

import io
import warnings
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure

from bigface.evaluation import plots
from bigface.evaluation.results import EvaluationResult
from bigface.reports.rendering import to_data_url


def render_charts(
    results: Sequence[EvaluationResult], open_set_result: EvaluationResult | None
) -> list[tuple[str, str]]:
    """Return the title and data URL of each chart whose curve was measured.

    ``results`` starts with the best one, and ``open_set_result`` is its `EvaluationResult.open_set_result`.
    """
    best_result = results[0]
    open_set_results = results if open_set_result is best_result else [open_set_result or best_result]
    chart_specs = [
        ("Members against strangers", "open_set", plots.open_set, open_set_results),
        ("Cumulative match", "cmc", plots.cmc, results),
        ("ROC of pairs", "roc", plots.roc, results),
        ("DET of pairs", "roc", plots.det, results),
        ("Accuracy against dimension", "by_dimension", plots.by_dimension, results),
    ]
    figures = [
        (title, plot(plotted_results))
        for title, curve_name, plot, plotted_results in chart_specs
        if curve_name in plotted_results[0].curves()
    ]
    figures.append(("Test images of a few people", plots.projection(best_result)))
    return [(title, _render_svg(figure)) for title, figure in figures]


def _render_svg(figure: Figure) -> str:
    """Return ``figure`` as a data URL. The browser renders its text, as Matplotlib's fonts lack many scripts."""
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg")
    return to_data_url("image/svg+xml", buffer.getvalue())
