"""Verification of listed pairs."""

import numpy as np
import pytest
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st

import bigface as bf
from bigface.evaluation import pairs
from bigface.evaluation.metrics import find_best_threshold

FOLD_COUNT = 4
IDENTITIES_PER_FOLD = 10
IMAGE_REFERENCES = [(f"Ann {identity}", number) for identity in range(50) for number in range(1, 5)]


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    X, y = make_blobs(4000, 16, 50, dtype=float)
    X = np.vstack([X[y == identity][:4] for identity in range(50)]) + np.random.default_rng(0).normal(0, 8, (200, 16))
    files = [f"{name}/{name}_{number:04d}.jpg" for name, number in IMAGE_REFERENCES]
    labels = [name for name, _ in IMAGE_REFERENCES]
    return bf.FaceSet.from_arrays(X - 128, labels, tmp_path_factory.mktemp("pairs"), columns={"file": files})


def iter_pair_lines():
    yield f"{FOLD_COUNT}\t{IDENTITIES_PER_FOLD}"
    for first in range(0, FOLD_COUNT * IDENTITIES_PER_FOLD, IDENTITIES_PER_FOLD):
        yield from (f"Ann_{first + identity}\t1\t2" for identity in range(IDENTITIES_PER_FOLD))
        yield from (
            f"Ann_{first + identity}\t3\tAnn_{first + (identity + 1) % IDENTITIES_PER_FOLD}\t4"
            for identity in range(IDENTITIES_PER_FOLD)
        )


PAIRS_TEXT = "\n".join(iter_pair_lines()) + "\n"


def evaluate_pairs_text(faces, directory, text=PAIRS_TEXT, method="none", encoding="utf-8"):
    (directory / "pairs.txt").write_bytes(text.encode(encoding))
    return pairs.evaluate_pairs(faces, directory / "pairs.txt", method)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1))
def test_find_best_threshold_maximizes_accuracy(cases):
    scores, mated_mask = map(np.array, zip(*cases, strict=True))
    max_correct_count = max(np.sum((scores > threshold) == mated_mask) for threshold in range(-4, 4))
    assert np.sum((scores > find_best_threshold(scores, mated_mask)) == mated_mask) == max_correct_count


def test_each_threshold_comes_from_the_other_folds(faces, tmp_path):
    result = evaluate_pairs_text(faces, tmp_path)
    X = faces.images.compute()
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    np.testing.assert_allclose(result.scores[[0, 10, 79]], [X[0] @ X[1], X[2] @ X[7], X[158] @ X[123]])
    for fold, threshold in enumerate(result.thresholds):
        fold_slice = slice(20 * fold, 20 * fold + 20)
        scores = np.delete(result.scores, fold_slice)
        mated_mask = np.delete(result.same, fold_slice)
        max_correct_count = max(np.sum((scores > cutoff) == mated_mask) for cutoff in scores)
        assert np.sum((scores > threshold) == mated_mask) == max_correct_count
    correct_mask = (result.scores > np.repeat(result.thresholds, 20)) == np.tile(np.arange(20) < 10, 4)
    assert 0.6 < result.accuracy == pytest.approx(correct_mask.mean())
    assert not result.learnt


def test_training_excludes_the_identities_of_the_tested_fold(faces, tmp_path, monkeypatch):
    training_label_sets = []
    fit_model = pairs.fit_model

    def record_training(options, samples, labels, executor):
        training_label_sets.append(set(labels.classes))
        return fit_model(options, samples, labels, executor)

    monkeypatch.setattr(pairs, "fit_model", record_training)
    assert evaluate_pairs_text(faces, tmp_path, method="auto").learnt
    assert training_label_sets == [
        {f"Ann {identity}" for identity in range(50) if identity // IDENTITIES_PER_FOLD != fold}
        for fold in range(FOLD_COUNT)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PAIRS_TEXT.replace("\n", "\r\n"), "utf-16"),
        (PAIRS_TEXT.replace("\t", "  "), "utf-8-sig"),
        ("View 2;;;\n\n" + PAIRS_TEXT.replace("\t", ";").replace("\n", ";;\n").replace("_", " "), "utf-8"),
        ("name,first,second,third\n" + PAIRS_TEXT.replace("\t", ",").replace(",1,", ',"1.0",') + "# end 1\n", "utf-8"),
    ],
    ids=range(4),
)
def test_delimiters_encodings_and_titles_do_not_change_the_result(text, encoding, faces, tmp_path):
    assert (
        evaluate_pairs_text(faces, tmp_path, text, encoding=encoding).to_json()
        == evaluate_pairs_text(faces, tmp_path).to_json()
    )


def test_list_without_a_fold_count_has_ten_folds(faces, tmp_path):
    result = evaluate_pairs_text(faces, tmp_path, PAIRS_TEXT.replace("4\t10", "40"))
    assert np.bincount(result.folds, result.same).tolist() == [4] * 10
    assert np.bincount(result.folds, ~result.same).tolist() == [4] * 10


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Ann_1\t1\t2", "Ann_1\t1\t9", r"lacks 1 of the photos .* photo 9 of 'Ann_1', on line 3"),
        ("Ann_1\t1\t2", "Ann_1\t1", "Line 3 .* is not a pair"),
        ("Ann_1\t1\t2\n", "", "declares 80 pairs, but the file has 79"),
        (PAIRS_TEXT, "", "two pairs or more"),
    ],
    ids=range(4),
)
def test_invalid_list_raises_input_error(old, new, message, faces, tmp_path):
    with pytest.raises(bf.InputError, match=message):
        evaluate_pairs_text(faces, tmp_path, PAIRS_TEXT.replace(old, new))


def test_pairs_command_matches_evaluate_pairs(faces, tmp_path, cli):
    expected = evaluate_pairs_text(faces, tmp_path, method="auto")
    command = ("evaluate", faces.path, "--pairs", tmp_path / "pairs.txt")
    assert cli(*command, "--json").json == expected.to_json()
    assert f"Accuracy {expected.accuracy:.2%}" in cli(*command).out
    cli(*command, "--folds", 3).assert_fails("--pairs is a protocol of its own")
