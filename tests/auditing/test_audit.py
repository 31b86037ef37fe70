"""The audit, on synthetic and on real faces."""

import json

import numpy as np
import pytest
from browser import render_in_browser
from PIL import Image, ImageFilter

import bigface as bf
from bigface.auditing.audit import audit


def generate_embeddings(image_counts, dimension=64, seed=0):
    """Return Gaussian clusters and their labels, with ``image_counts[i]`` rows of label i."""
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(image_counts)), image_counts)
    identity_means = rng.normal(size=(len(image_counts), dimension))
    X = identity_means[y] + rng.normal(0, 0.6, (len(y), dimension))
    return X.astype("f4"), y


def corrupt_labels(labels, flip_fraction, split_count):
    """Flip ``flip_fraction`` of the labels, and split ``split_count`` identities into two labels each.

    Return the corrupted labels, the true label of each flipped row, and the set of label pairs.
    """
    rng = np.random.default_rng(7)
    noisy_labels = labels.astype(str).astype(object)
    classes, image_counts = np.unique(noisy_labels, return_counts=True)
    split_classes, other_classes = np.split(rng.permutation(classes[image_counts >= 10]), [split_count])
    for label in split_classes:
        noisy_labels[np.flatnonzero(noisy_labels == label)[::2]] = f"{label} II"
    flipped = {}
    candidate_rows = np.flatnonzero(np.isin(noisy_labels, other_classes))
    for row_index in rng.choice(candidate_rows, round(flip_fraction * len(noisy_labels)), replace=False):
        flipped[row_index] = noisy_labels[row_index]
        noisy_labels[row_index] = rng.choice(other_classes[other_classes != flipped[row_index]])
    return noisy_labels, flipped, {(label, f"{label} II") for label in split_classes}


def get_label_findings(result):
    """Return the suggested label of each mislabeled row, and the set of label pairs that are one identity."""
    suggested_labels = {finding["row"]: finding["looks_like"] for finding in result.mislabelled}
    return suggested_labels, {tuple(finding["people"]) for finding in result.same_person}


@pytest.mark.parametrize(
    "transform", [lambda X: X, lambda X: X * 1e20, lambda X: X * 1e-25, lambda X: X.astype(float) + 1e9]
)
def test_findings_do_not_depend_on_scale_or_offset(transform):
    X, y = generate_embeddings([12] * 60 + [1] * 40)
    noisy_labels, flipped, split_pairs = corrupt_labels(y, 0.03, 3)
    result = audit((transform(X), noisy_labels))
    assert get_label_findings(result) == (flipped, split_pairs)
    assert result.near_duplicates == result.unusable == result.mixed == []
    margins = [finding["other"] - finding["own"] for finding in result.mislabelled]
    assert margins == sorted(margins, reverse=True)


@pytest.mark.parametrize("image_counts", [[1], [1, 1], [2, 2], [4] * 3, [1] * 50, [2] * 50, [300, 3, 3, 1]], ids=str)
def test_clean_sets_of_any_shape_have_no_findings(image_counts):
    result = audit(generate_embeddings(image_counts))
    assert not any(result.findings.values())
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["images"] == sum(image_counts)


@pytest.mark.parametrize("identity_count", [1, 20])
def test_uninformative_labels_give_a_warning_and_no_findings(identity_count):
    X = np.random.default_rng(0).normal(size=(400, 64))
    with pytest.warns(UserWarning, match="names were not checked"):
        assert not any(audit((X, np.arange(400) % identity_count)).findings.values())


def test_mislabeled_row_does_not_flag_the_correct_rows_of_its_label():
    X, y = generate_embeddings([10] * 30 + [2, 1, 1, 1, 1])
    # Rows 0 and 10 join identities of 2 and 1 images. Rows 303 and 305, which have no mate, join those of 1 and 10.
    y[[0, 10, 303, 305]] = 30, 31, 33, 5
    result = audit((X, y))
    assert {row: label for row, label in get_label_findings(result)[0].items() if row != 305} == {0: 0, 10: 1}
    assert 305 in get_label_findings(result)[0]
    assert [finding["rows"] for finding in result.mixed] == [[303, 304]]


@pytest.mark.parametrize("mislabeled_row", [300, 301])
def test_file_name_decides_which_of_two_rows_is_mislabeled(mislabeled_row, tmp_path):
    X, y = generate_embeddings([10] * 30 + [1, 1])
    labels = [*y[:300].astype(str), "Ann Lee", "Ann Lee"]
    file_names = ["Ann Lee/ann_lee_1.jpg"] * 302
    file_names[mislabeled_row] = "Ann Lee/IMG_7.jpg"
    result = audit(bf.FaceSet.from_arrays(X, labels, tmp_path, columns={"file": file_names}))
    assert (list(get_label_findings(result)[0]), result.mixed) == ([mislabeled_row], [])


def test_near_duplicates_are_grouped_within_and_across_labels():
    X, y = generate_embeddings([200] * 5 + [1] * 300)
    copied_rows = [3, 3, 250, 1100]
    copies = X[copied_rows] + np.random.default_rng(1).normal(0, 0.05, (4, 64)).astype("f4")
    result = audit((np.vstack([X, copies, np.zeros((2, 64), "f4")]), [*y, 0, 0, 1, 999, 0, 1]))
    assert result.near_duplicates[0]["people"] == [105, 999]
    assert sorted(finding["rows"] for finding in result.near_duplicates) == [[3, 1300, 1301], [250, 1302], [1100, 1303]]
    assert get_label_findings(result) == ({}, {(105, 999)})
    assert [(finding["row"], finding["reason"]) for finding in result.unusable] == [(1304, "blank"), (1305, "blank")]


def test_label_errors_are_found_on_a_cluster_with_a_small_budget(client, tmp_path):
    X, y = generate_embeddings([12] * 3000)
    noisy_labels, flipped, split_pairs = corrupt_labels(y, 0.01, 10)
    faces = bf.FaceSet.from_arrays(X, noisy_labels, tmp_path)
    assert get_label_findings(audit(faces, memory="60MB")) == (flipped, split_pairs)
    with pytest.raises(bf.BudgetError, match="The audit needs"):
        audit(faces, memory="5MB")


def test_precision_and_recall_on_lfw(lfw, tmp_path):
    faces = bf.ingest(lfw, tmp_path)
    noisy_labels, flipped, split_pairs = corrupt_labels(faces.labels, 0.02, 5)
    flagged, pairs = get_label_findings(audit((faces, noisy_labels)))
    assert len(flagged.items() & flipped.items()) >= 0.95 * len(flipped)
    assert pairs >= split_pairs
    assert len(flagged.keys() & flipped.keys()) + len(split_pairs) >= 0.9 * (len(flagged) + len(pairs))


def test_precision_and_recall_on_orl(orl):
    noisy_labels, flipped, split_pairs = corrupt_labels(orl.labels, 0.03, 3)
    flagged, pairs = get_label_findings(audit((orl, noisy_labels)))
    assert len(flagged.items() & flipped.items()) >= 0.75 * max(len(flipped), len(flagged))
    assert len(pairs & split_pairs) >= 2 >= len(pairs - split_pairs)


def test_unusable_images_are_reported_with_their_reasons(orl):
    X = orl.images.compute()
    X[0] = 255
    X[11] //= 40
    X[22] = np.random.default_rng(0).integers(0, 256, X[0].shape)
    X[33] = Image.fromarray(X[33]).filter(ImageFilter.GaussianBlur(7))
    reasons = {finding["row"]: finding["reason"] for finding in audit((X, orl.labels)).unusable}
    assert reasons == {0: "blank", 11: "almost blank", 22: "noise", 33: "blurred"}


def test_audit_command_reports_findings_and_escapes_labels(synthetic_dataset, tmp_path, cli):
    X = synthetic_dataset[0]
    y = synthetic_dataset[1].astype(object)
    markup_label = "<script>document.title='run'</script>\x1b[2J"
    y[:10] = markup_label
    y[15] = markup_label
    y[20:25] = "twin"
    file_names = [f"<b>{row}.png" for row in range(len(y))]
    faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces", columns={"file": file_names})
    report_path = tmp_path / "audit.html"
    summary = cli("audit", faces.path, "--json", "--report", report_path).json
    (finding,) = summary["mislabelled"]
    assert (finding["image"], finding["person"], finding["looks_like"]) == ("<b>15.png", markup_label, y[14])
    assert [finding["people"] for finding in summary["same_person"]] == [sorted([y[25], "twin"])]
    text_output = cli("audit", faces.path).out
    assert "<b>15.png looks like" in text_output
    assert "\x1b" not in text_output
    assert bf.FaceSet.open(faces.path).version == 1
    rendered_html = render_in_browser(report_path)
    assert "<title>bigface audit</title>" in rendered_html
    assert "&lt;b&gt;15.png looks like" in rendered_html
