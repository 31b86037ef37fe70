"""Formats the harness's results as Markdown and as a plot."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness import is_peer
from benchmarks.tables import format_number

TABLE_HEADER = "| | Seconds | Ratio | Target | Peak MB | Passes | Accuracy | Note |\n|---|--:|--:|---|--:|--:|--:|---|"


def format_case_rows(case, results):
    """Return the table rows of ``case``: its title, and then one row for each of ``results``."""
    lines = [f"| **{case.title}** (`{case.name}`) | | | | | | | |"]
    for result in results:
        target = result.get("target", "")
        if not result.get("met", True):
            target += ": **missed**"
        notes = [result.get("error"), result.get("note")]
        if "share_of_limit" in result:
            notes.append(f"{result['share_of_limit']:.0%} of the {case.bottleneck[0]} limit")
        cells = [
            result["contender"],
            format_number(result["seconds"]) if "seconds" in result else "",
            format_number(result["ratio"]) if "ratio" in result else "",
            target,
            f"{result['peak_bytes'] / 1e6:,.0f}" if "peak_bytes" in result else "",
            f"{result['passes']:,}" if "passes" in result else "",
            f"{result['accuracy']:.1%}" if "accuracy" in result else "",
            "; ".join(filter(None, notes)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot_speedups(results_by_case, output_path):
    """Save a bar chart of the time of each case's fastest peer, as a multiple of bigface's time."""
    bars = []
    for case_name, results in results_by_case.items():
        peer_results = [result for result in results if "ratio" in result and is_peer(result)]
        if peer_results:
            fastest_result = min(peer_results, key=lambda result: result["ratio"])
            bars.append((fastest_result["ratio"], f"{case_name}: {fastest_result['contender']}"))
    ratios, bar_labels = zip(*sorted(bars), strict=True)
    figure = Figure((7, 0.9 + 0.26 * len(bars)), layout="constrained")
    axes = figure.add_subplot(xlabel="The fastest peer's time, as a multiple of bigface's", ymargin=0.01, xmargin=0.1)
    axes.bar_label(axes.barh(bar_labels, ratios), fmt="%.1fx", padding=3)
    for ratio, line_style in ((1, "-"), (2, ":")):
        axes.axvline(ratio, color="black", linestyle=line_style, linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bigface"}):
        figure.savefig(output_path, metadata={"Date": None})
