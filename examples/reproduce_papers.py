"""Rerun the protocols of the five source papers, and print the published figures beside the measured ones.

python examples/reproduce_papers.py DATA [--repeats N]

DATA holds orl/, pie.zip, ORL_32x32.mat and Yale_32x32.mat. docs/papers.md explains the differences.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import bigface as bf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--repeats", type=int, default=10)
arguments = parser.parse_args()


def measure_accuracy(faces, method, images_per_identity, metric="euclidean", **match_options):
    """Return the mean rank-1 accuracy on pixels, in percent."""
    recognizer = bf.Recognizer(method, features="pixels", metric=metric, **match_options)
    result = bf.evaluate(faces, recognizer, train_per_person=images_per_identity, repeats=arguments.repeats)
    return 100 * result.mean["rank1"]


def measure_error(faces, method, images_per_identity):
    """Return the mean rank-1 error on pixels, in percent."""
    return 100 - measure_accuracy(faces, method, images_per_identity)


def print_table(heading, columns, rows):
    """Print a Markdown table.

    Each of ``rows`` is a name, a function from a column to its measured figure, and the published figures or None.
    """
    print(f"\n| {heading} | {' | '.join(map(str, columns))} |")
    print("|---|" + "--:|" * len(columns))
    for name, measure, published_figures in rows:
        cells = []
        for column, published in zip(columns, published_figures or [None] * len(columns), strict=True):
            suffix = f" ({published})" if published else ""
            cells.append(f"{measure(column):.1f}{suffix}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def reproduce_srda_paper(orl, pie):
    # The paper's alpha is 1, for pixels in 0..1.
    srda = bf.SRDA(alpha=255.0**2)
    pie_rows = [
        ("ULDA", partial(measure_error, pie, bf.ULDA()), [31.8, 20.5, 10.9, 8.2, 7.2, 6.4]),
        ("SRDA", partial(measure_error, pie, srda), [19.5, 10.8, 8.4, 6.9, 6.3, 5.7]),
    ]
    print_table("PIE error, by images per identity", [10, 20, 30, 40, 50, 60], pie_rows)
    orl_rows = [
        ("Eigenfaces", partial(measure_accuracy, orl, bf.Eigenfaces(), match="vote"), ["88.5 and 90.0"]),
        ("Fisherfaces", partial(measure_accuracy, orl, bf.Fisherfaces(), match="vote"), ["93.5 and 95.0"]),
    ]
    print_table("ORL, a vote of 3 neighbors, by images per identity", [5], orl_rows)


def reproduce_dlda_paper(orl):
    methods = {
        "Fisherfaces, n - c components": bf.Fisherfaces(n_pca="classic"),
        "DLDA, eta = 0": bf.DLDA(eta=0.0),
        "DLDA/QR, default eta": bf.DLDAQR(),
        "DLDA/QR, eta = 1 as printed": bf.DLDAQR(eta=1.0),
    }
    published_by_metric = {
        "euclidean": [[89.85, 92.90, 93.13], [92.58, 95.00, 95.10], [92.71, 96.00, 96.56], None],
        "cosine": [[91.62, 93.25, 93.31], [92.6, 94.10, 94.75], [93.05, 95.50, 96.31], None],
    }
    for metric, published_rows in published_by_metric.items():
        measures = [partial(measure_accuracy, orl, method, metric=metric) for method in methods.values()]
        rows = zip(methods, measures, published_rows, strict=True)
        print_table(f"ORL, {metric}, by images per identity", [4, 5, 6], rows)

    def measure_dimension(dimension):
        return measure_accuracy(orl, bf.DLDAQR(n_components=dimension), 5)

    dimension_rows = [("DLDA/QR", measure_dimension, None)]
    print_table("ORL, 5 images per identity, by dimension", [20, 25, 30, 35, 39], dimension_rows)


def reproduce_discriminant_vectors_paper(orl):
    def measure_vectors(constraint, vector_count):
        return measure_accuracy(orl, bf.DiscriminantVectors("fisher", constraint, vector_count), 5)

    rows = [
        ("Orthogonal", partial(measure_vectors, "orthogonal"), [96.80, 97.25, None]),
        ("Uncorrelated", partial(measure_vectors, "uncorrelated"), [96.7, None, 97.70]),
    ]
    print_table("ORL, 5 images per identity, by vectors", [39, 45, 63], rows)


def reproduce_kernel_paper(orl):
    method_classes = (bf.Eigenfaces, bf.KPCA, bf.Fisherfaces, bf.KDDA, bf.KDA, bf.KernelSRDA)
    rows = [(cls.__name__, partial(measure_accuracy, orl, cls()), None) for cls in method_classes]
    print_table("ORL, by images per identity", [5], rows)


def reproduce_neighborhood_paper(small_orl, small_yale):
    published_for_orl = {
        bf.KPCA: [88.72, 91.15, 92.65],
        bf.NPE: [None, None, 93.56],
        bf.NPDE: [None, None, 95.38],
        bf.KONPDE: [None, None, 97.67],
    }
    for dataset_name, faces, published in (("ORL", small_orl, published_for_orl), ("Yale", small_yale, {})):
        rows = [
            (cls.__name__, partial(measure_accuracy, faces, cls()), published.get(cls)) for cls in published_for_orl
        ]
        print_table(f"{dataset_name} 32 x 32, by images per identity", [3, 4, 5], rows)


with tempfile.TemporaryDirectory() as store_directory:
    source_names = ("orl", "pie.zip", "ORL_32x32.mat", "Yale_32x32.mat")
    face_sets = [bf.ingest(arguments.data / name, Path(store_directory, name)) for name in source_names]
    orl, pie, small_orl, small_yale = face_sets
    print(f"In %, as the mean of {arguments.repeats} splits. Published figures are in parentheses.")
    reproduce_srda_paper(orl, pie)
    reproduce_dlda_paper(orl)
    reproduce_discriminant_vectors_paper(orl)
    reproduce_kernel_paper(orl)
    reproduce_neighborhood_paper(small_orl, small_yale)
