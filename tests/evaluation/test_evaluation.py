"""Protocols, metrics and the report."""

import re

import numpy as np
import pytest
from browser import render_in_browser
from helpers import make_blobs
from matplotlib.figure import Figure
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score, roc_curve, top_k_accuracy_score

import bigface as bf
from bigface.cli import progress_display
from bigface.evaluation import plots
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.evaluation.metrics import compute_wilson_interval
from bigface.evaluation.options import ProtocolOptions
from bigface.evaluation.splitter import Splitter
from bigface.linalg.blocks import resize_blocks
from bigface.recognition.options import METHOD_NAMES

X, y = make_blobs(1500, 16, 40, dtype=float)
X += np.random.default_rng(1).normal(0, 12, X.shape)
MARKUP_LABELS = ["<script>document.title='run'</script>", "=1+1", "$\\bad$", "_hidden"]


def create_splits(**options):
    return list(Splitter(ProtocolOptions(**options), LabeledDataset.from_input((X, y))))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("is_batched", [False, True], ids=["one batch", "many batches"])
def test_metrics_agree_with_scikit_learn(metric, is_batched, monkeypatch):
    train_mask = (np.arange(1500) < 700) & (y < 30)
    probe_mask = np.arange(1500) >= 700
    recognizer = bf.Recognizer(bf.RDA(), metric=metric, false_accept=0.1)
    if is_batched:
        monkeypatch.setattr("bigface.recognition.matcher.resize_blocks", lambda blocks, _: resize_blocks(blocks, 70))
    result = bf.evaluate((X[train_mask], y[train_mask]), recognizer, probes=(X[probe_mask], y[probe_mask]))

    method = bf.RDA().fit(X[train_mask], y[train_mask])
    probe_labels = y[probe_mask]
    probes = method.transform(X[probe_mask])
    gallery = method.transform(X[train_mask])
    mated_mask = probe_labels < 30
    scores = (metric == "cosine") - cdist(probes, gallery, metric)
    identity_scores = np.array([scores[:, y[train_mask] == label].max(axis=1) for label in range(30)]).T
    mated_pair_mask = (probe_labels[:, None] == y[train_mask]).ravel()
    fmr, tmr, _ = roc_curve(mated_pair_mask, scores.ravel(), drop_intermediate=False)
    best_scores = identity_scores.max(axis=1)
    correct_mask = identity_scores.argmax(axis=1) == probe_labels
    threshold = recognizer.fit(X[train_mask], y[train_mask]).threshold_

    def compute_tpir(max_fpir):
        valid_cutoffs = (cutoff for cutoff in best_scores if np.mean(best_scores[~mated_mask] >= cutoff) <= max_fpir)
        return max(np.mean(correct_mask[mated_mask] & (best_scores[mated_mask] >= cutoff)) for cutoff in valid_cutoffs)

    expected = {
        **{
            f"rank{k}": top_k_accuracy_score(probe_labels[mated_mask], identity_scores[mated_mask], k=k)
            for k in (1, 5, 10)
        },
        "eer": brentq(lambda rate: 1 - rate - np.interp(rate, fmr, tmr), 0, 1),
        "auc": roc_auc_score(mated_pair_mask, scores.ravel()),
        **{f"tar_at_far_{rate}": tmr[fmr <= rate].max() for rate in (0.01, 0.001)},
        **{f"detected_at_far_{rate}": compute_tpir(rate) for rate in (0.05, 0.01)},
        "strangers_admitted": np.mean(best_scores[~mated_mask] > threshold),
        "members_named": np.mean((correct_mask & (best_scores > threshold))[mated_mask]),
    }
    assert result.mean == pytest.approx(expected, abs=3e-4)
    for dimension, accuracy in result.splits[0].by_dimension.items():
        nearest = cdist(probes[mated_mask, :dimension], gallery[:, :dimension], metric).argmin(axis=1)
        assert accuracy == pytest.approx(np.mean(y[train_mask][nearest] == probe_labels[mated_mask]), abs=0.02)


def test_train_per_person_selects_k_random_rows_of_each_identity():
    first, second = create_splits(train_per_person=3, repeats=2)
    assert set(np.bincount(y[first.train_rows])) == {3}
    assert sorted([*first.train_rows, *first.probe_rows]) == list(range(1500))
    assert first.train_rows.tolist() != second.train_rows.tolist()


def test_folds_and_groups_test_each_image_once():
    for options in ({"folds": 4}, {"group": np.arange(1500) % 4}):
        splits = create_splits(**options)
        assert sorted(np.concatenate([split.probe_rows for split in splits])) == list(range(1500))
        assert all(len(split.train_rows) + len(split.probe_rows) == 1500 for split in splits)


def test_non_mated_and_unseen_identities_are_excluded_from_training():
    (split,) = create_splits(train_per_person=3, repeats=1, strangers=0.25, unseen=0.5)
    train_labels, enrolled_labels, probe_labels = (set(y[row_indices]) for row_indices in split[:3])
    assert (len(train_labels), len(enrolled_labels), len(probe_labels)) == (10, 20, 40)
    assert train_labels.isdisjoint(enrolled_labels)


def test_split_values_assign_the_rows():
    (split,) = create_splits(split=["Train", "test ", ""] * 500)
    assert (split.train_rows.tolist(), split.probe_rows.tolist()) == (list(range(0, 1500, 3)), list(range(1, 1500, 3)))


def test_min_photos_excludes_small_identities():
    (split,) = create_splits(min_photos=40, repeats=1)
    assert sorted([*split.train_rows, *split.probe_rows]) == np.flatnonzero(np.bincount(y)[y] >= 40).tolist()


def test_large_dataset_uses_one_split_and_reports_probe_sampling(monkeypatch):
    full_result = bf.evaluate((X, y), "rda", repeats=1)
    monkeypatch.setattr("bigface.evaluation.splitter._MAX_REPEATED_ROW_COUNT", 1000)
    monkeypatch.setattr("bigface.evaluation.scoring._MAX_PAIR_COUNT", 10**4)
    monkeypatch.setattr("bigface.evaluation.scoring._PROBE_SAMPLE_SIZE", 150)
    sampled_result = bf.evaluate((X, y), "rda", max_probes=400)
    assert (len(sampled_result.splits), len(sampled_result.probe_results.row_indices)) == (1, 400)
    assert "tested on a random" in sampled_result.protocol
    assert "tested on a random" not in full_result.protocol
    assert sampled_result.interval["rank1"][0] < full_result.mean["rank1"] < sampled_result.interval["rank1"][1]
    assert sampled_result.mean["eer"] == pytest.approx(full_result.mean["eer"], abs=0.02)


def test_wilson_interval_has_nominal_coverage_for_clustered_and_repeated_trials():
    rng = np.random.default_rng(0)
    label_indices = np.repeat(np.arange(60), 20)
    covered_count = 0
    for _ in range(400):
        correct_mask = rng.random(1200) < rng.beta(4, 1, 60)[label_indices]
        repeated_trials = (np.tile(array, 3) for array in (correct_mask, label_indices, np.arange(1200)))
        lower_bound, upper_bound = compute_wilson_interval(correct_mask.mean(), *repeated_trials)
        covered_count += lower_bound < 0.8 < upper_bound
    assert 0.92 < covered_count / 400 < 0.98
    error_free_interval = compute_wilson_interval(1, np.ones(100, bool), label_indices[:100], np.arange(100))
    assert error_free_interval == pytest.approx((0.963, 1), abs=1e-3)


def test_worst_people_reports_the_most_confused_identity():
    X_confusable = np.where((y == 7)[:, None] & (np.arange(1500) >= 750)[:, None], X[y == 9].mean(axis=0), X)
    worst = bf.evaluate((X_confusable, y), "rda", split=["train"] * 750 + ["test"] * 750).worst_people()[0]
    assert worst == (7, np.sum(y[750:] == 7), np.sum(y[750:] == 7), 9)


def test_group_leaves_one_identity_out_when_labels_are_expressions(tmp_path):
    faces = bf.FaceSet.from_arrays(X[y < 3], np.arange((y < 3).sum()) % 5, tmp_path, columns={"expression": y[y < 3]})
    result = bf.evaluate(faces.labelled_by("expression"), group="person")
    assert len(result.splits) == 5
    assert result.mean["rank1"] > 0.8


def test_compare_uses_the_same_splits():
    first, second, third = bf.compare((X, y), [bf.DLDA(), "dlda-qr", bf.Eigenfaces(2)], repeats=3, unseen=0.2)
    assert first.values("rank1").tolist() == second.values("rank1").tolist()
    assert third.mean["rank1"] < first.mean["rank1"]
    assert first.spread["rank1"] == pytest.approx(np.std(first.values("rank1"), ddof=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3, "train_per_person": 2}, "Choose one"),
        ({"train_per_person": 999}, "no image is left"),
        ({"strangers": 30}, "must be a fraction"),
        ({"min_photos": 999}, "excludes every person"),
        ({"split": ["train", "dev"] * 750}, "value 'dev'"),
        ({"split": "part"}, "only a FaceSet"),
        ({"folds": 1}, "at least 2"),
    ],
)
def test_invalid_protocol_raises_input_error(options, message):
    with pytest.raises(bf.InputError, match=message):
        bf.evaluate((X, y), **options)


@pytest.fixture(scope="module")
def markup_results(synthetic_dataset):
    labels = np.array([MARKUP_LABELS[number] if number < 4 else str(number) for number in range(20)])[
        np.arange(200) // 10
    ]
    noisy = np.clip(
        synthetic_dataset[0] + np.random.default_rng(0).normal(0, 50, synthetic_dataset[0].shape), 0, 255
    ).astype(np.uint8)
    return bf.compare((noisy[:60], labels[:60]), ["srda", "eigenfaces"], train_per_person=2, repeats=2)


def test_plots_are_figures(markup_results, synthetic_dataset):
    assert all(
        isinstance(plot(markup_results), Figure) for plot in (plots.cmc, plots.roc, plots.det, plots.by_dimension)
    )
    assert len(plots.faces(synthetic_dataset[0][:4], MARKUP_LABELS).axes) == 4
    assert set(MARKUP_LABELS) < {
        text.get_text() for text in plots.projection(markup_results[0]).axes[0].get_legend().get_texts()
    }


def test_report_escapes_labels_in_a_browser(markup_results, tmp_path):
    report_path = tmp_path / "report.html"
    markup_results[0].report(report_path)
    rendered_html = render_in_browser(report_path)
    assert "<title>bigface evaluation</title>" in rendered_html
    assert "&lt;script&gt;document.title='run'&lt;/script&gt;" in rendered_html


def test_report_starts_with_the_verdict_and_names_its_dataset(tmp_path, cli):
    faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces", columns={"file": [f"photo-{n}.jpg" for n in range(1500)]})
    result = cli(
        "evaluate", faces.path, "--train-per-person", 2, "--repeats", 1, "--json", "--report", tmp_path / "page"
    ).json
    page = (tmp_path / "page").read_text()
    parts = ["Not usable", f"{result['rank1']:.1%}", "had only 2", faces.path, "pixels", "Strangers admitted"]
    offsets = [page.index(part) for part in (*parts, "do worst", "photo-", "Curves")]
    assert offsets == sorted(offsets)
    assert "±" not in page


def test_comparison_of_all_methods_fits_in_100_columns(synthetic_dataset, tmp_path, cli):
    faces = bf.FaceSet.from_arrays(synthetic_dataset[0][:, ::2, ::2], synthetic_dataset[1], tmp_path)
    options = "--methods", "all", "--features", "pixels,normalised", "--repeats", 2, "--strangers", 0.2
    lines = cli("compare", faces.path, *options).out.splitlines()
    assert max(map(len, lines)) <= 100
    row_headings = [line[:12].split()[0] for line in lines[-2 * len(METHOD_NAMES) :]]
    assert row_headings == [name[:12] for name in METHOD_NAMES] * 2


def test_progress_is_logged_when_stderr_is_not_a_tty(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(progress_display, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(progress_display, "_LINE_INTERVAL_SECONDS", 0.001)
    result = cli("evaluate", bf.FaceSet.from_arrays(X, y, tmp_path).path, "--json")
    assert result.json["splits"] == 10
    assert "of 10 after 0 s" in result.err


def test_command_line_and_report_give_one_verdict(synthetic_dataset, tmp_path, cli):
    faces = bf.FaceSet.from_arrays(*synthetic_dataset, tmp_path / "faces")
    # Rank-1 accuracy is high, but this threshold rejects every probe.
    arguments = "evaluate", faces.path, "--repeats", 1, "--threshold", 2
    plain_output = cli(*arguments).out
    report_output = cli(*arguments, "--report", tmp_path / "page.html").out
    page_verdict = re.search(r"<p><b>(.*?)</p>", (tmp_path / "page.html").read_text())[1].replace("</b>", "")
    assert page_verdict.startswith("Not usable")
    for output in (plain_output, report_output):
        assert " ".join(output.split()).startswith(f"{page_verdict} Features:")
