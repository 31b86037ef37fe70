"""Commands that evaluate recognizers on a face set, or audit the face set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import bigface
from bigface.cli.common_options import DEFAULT_RESOURCES, Json, Label, ResourceOptions, StorePath, open_face_set
from bigface.cli.output import print_result, print_table, print_wrapped
from bigface.errors import InputError
from bigface.evaluation.options import ProtocolOptions
from bigface.options import make_option
from bigface.recognition.options import FEATURE_NAMES, METHOD_NAMES, RecognizerOptions

if TYPE_CHECKING:
    from bigface.evaluation.results import EvaluationResult

_DEFAULT_COMPARED_METHODS = ("auto", "srda", "dlda-qr", "fisherfaces", "eigenfaces")
_MAX_NAME_LENGTH = 31
_MAX_PRINTED_FINDINGS = 10

Probes = Annotated[str | None, Option(metavar="STORE", help="Test on this face set.")]
Report = Annotated[str | None, Option(metavar="FILE.html", help="Write a page with pictures.")]


def _parse_name_lists(texts: list[str]) -> tuple[str, ...]:
    """Return the distinct names in the comma-separated ``texts``, in order of first occurrence."""
    return tuple(dict.fromkeys(name.strip() for text in texts for name in text.split(",") if name.strip()))


@dataclass(frozen=True)
class ComparisonOptions(RecognizerOptions):
    """`RecognizerOptions` in which ``method`` and ``features`` are tuples of names."""

    method: Any = make_option(
        (),
        f"Of {', '.join(METHOD_NAMES)}; or all. [default: auto; for compare, {','.join(_DEFAULT_COMPARED_METHODS)}]",
        "--method",
        "--methods",
        metavar="NAMES",
        parse=_parse_name_lists,
        repeated=True,
    )
    features: Any = make_option(
        (), f"Of {', '.join(FEATURE_NAMES)}.", metavar="NAMES", parse=_parse_name_lists, repeated=True
    )

    def __post_init__(self) -> None:
        """Skip validation: each result of `list_recognizer_options` validates itself."""

    def list_recognizer_options(self, default_methods: Sequence[str]) -> list[RecognizerOptions]:
        """Return the options for each of ``method``, or of ``default_methods``, with the first of ``features``."""
        features = self.features[0] if self.features else "auto"
        shared_options = {name: value for name, value in vars(self).items() if name not in ("method", "features")}
        methods = self.method or default_methods
        return [RecognizerOptions(method=method, features=features, **shared_options) for method in methods]


def evaluate(
    store: StorePath,
    options: ComparisonOptions,
    protocol: ProtocolOptions,
    probes: Probes = None,
    pairs: Annotated[str | None, Option(metavar="FILE", help="Verify these pairs, listed as in LFW.")] = None,
    encoding: Annotated[str, Option(help="Of the list of pairs.")] = "utf-8",
    label: Label = None,
    report: Report = None,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Measure how well a method does on a face set."""
    if len(options.method) > 1 or len(options.features) > 1 or "all" in options.method:
        raise InputError("evaluate takes one method and one kind of features. Use compare for several.")
    if pairs and (protocol != ProtocolOptions() or probes or report):
        raise InputError("--pairs is a protocol of its own. Omit --report and the options of the other protocols.")
    (recognizer,) = options.list_recognizer_options(["auto"])
    with resources.connect_cluster():
        faces = open_face_set(store, label)
        if pairs:
            pairs_result = bigface.evaluate_pairs(faces, pairs, recognizer, encoding=encoding, memory=resources.memory)
            _print_pairs_result(pairs_result, as_json)
            return
        probe_faces = open_face_set(probes, label) if probes else None
        result = bigface.evaluate(faces, recognizer, probes=probe_faces, memory=resources.memory, **vars(protocol))
        _report_results([result], report, as_json)


def compare(
    store: StorePath,
    options: ComparisonOptions,
    protocol: ProtocolOptions,
    probes: Probes = None,
    label: Label = None,
    report: Report = None,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Measure several methods or features on the same splits."""
    recognizers = options.list_recognizer_options(_DEFAULT_COMPARED_METHODS)
    with resources.connect_cluster():
        faces = open_face_set(store, label)
        probe_faces = open_face_set(probes, label) if probes else None
        results = bigface.compare(
            faces, recognizers, features=options.features, probes=probe_faces, memory=resources.memory, **vars(protocol)
        )
        _report_results(results, report, as_json)


def _report_results(results: Sequence["EvaluationResult"], report_path: str | None, as_json: bool) -> None:
    """Print ``results``, and write the HTML report if ``report_path`` is given. The verdict may train more models."""
    if as_json:
        for result in results:
            print_result(result.to_json(), as_json)
    else:
        _print_verdict_and_table(results)
    if report_path:
        from bigface.reports.evaluation_report import write_evaluation_report

        write_evaluation_report(results, report_path)


def _print_verdict_and_table(results: Sequence["EvaluationResult"]) -> None:
    """Print the verdict and the protocol, then a row for each metric of one result, or for each of several results."""
    from bigface.evaluation.display import truncate_label
    from bigface.evaluation.results import METRIC_DESCRIPTIONS, METRIC_HEADINGS, list_compared_metrics
    from bigface.reports.verdict import build_verdict, select_best_result

    best_result = select_best_result(results)
    split_count = len(results[0].splits)
    splits_text = f"mean and standard deviation over {split_count} splits" if split_count > 1 else "one split"
    print_wrapped(" ".join(build_verdict(results)))
    print_wrapped(f"Features: {best_result.features}. Protocol: {best_result.protocol}; {splits_text}, in %.")
    print()
    if len(results) == 1:
        rows = [
            [METRIC_DESCRIPTIONS[metric], _format_metric_cell(best_result, metric, with_spread=True)]
            for metric in best_result.mean
        ]
        rows.append(["Seconds to train", f"{best_result.seconds:.2f}"])
    else:
        metrics = list_compared_metrics(results)
        rows = [["", *(METRIC_HEADINGS[metric] for metric in metrics), "Seconds"]]
        for result in results:
            cells = [_format_metric_cell(result, metric, with_spread=metric == "rank1") for metric in metrics]
            rows.append([truncate_label(result.name, _MAX_NAME_LENGTH), *cells, f"{result.seconds:.2f}"])
    print_table(rows)


def _format_metric_cell(result: "EvaluationResult", metric: str, with_spread: bool) -> str:
    """Return the mean of ``metric`` in percent, optionally with its standard deviation, or "" if it is absent."""
    if metric not in result.mean:
        return ""
    text = f"{100 * result.mean[metric]:.2f}"
    if with_spread and len(result.splits) > 1:
        text += f" +- {100 * result.spread[metric]:.2f}"
    return text


def _print_pairs_result(result: "bigface.PairsEvaluation", as_json: bool) -> None:
    if as_json:
        print_result(result.to_json(), as_json)
        return
    print(f"Accuracy {result.accuracy:.2%}, standard error {result.standard_error:.2%}.")
    training_text = f"{result.name} learnt from the people outside each fold" if result.learnt else "nothing was learnt"
    size_text = f"{len(result.same):,} pairs in {len(result.thresholds)} folds"
    print_wrapped(f"{size_text}. Features: {result.features}; {training_text}.")


def audit(
    store: StorePath,
    label: Label = None,
    report: Report = None,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Find wrong labels, names that are one person, near-duplicates and unusable images. It changes nothing."""
    with resources.connect_cluster():
        result = bigface.audit(open_face_set(store, label), memory=resources.memory)
        if report:
            result.report(report)
    if as_json:
        print_result(result.to_json(), as_json)
    else:
        _print_findings(result)


def _print_findings(result: "bigface.Audit") -> None:
    """Print the count, the first findings and the remedy for each kind of finding."""
    from bigface.auditing.findings import FINDING_KINDS, format_finding

    print_wrapped(result.dataset.description)
    for kind, findings in result.findings.items():
        count_text = f"{len(findings):,}" if findings else "none"
        print(f"\n{FINDING_KINDS[kind].title}: {count_text}")
        for finding in findings[:_MAX_PRINTED_FINDINGS]:
            print_wrapped(format_finding(kind, finding), indent="  ")
        if len(findings) > _MAX_PRINTED_FINDINGS:
            print(f"  ... and {len(findings) - _MAX_PRINTED_FINDINGS:,} more: see --report or --json")
        if findings:
            print_wrapped(FINDING_KINDS[kind].remedy, indent="  ")


COMMANDS = (evaluate, compare, audit)
