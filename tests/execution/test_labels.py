"""`EncodedLabels`, compared with plain Python and NumPy."""

import unicodedata

import numpy as np
import pytest
from helpers import measure_peak_bytes
from hypothesis import given
from hypothesis import strategies as st

import bigface as bf
from bigface.execution.labels import EncodedLabels

STRING_LABELS = st.text("abé \U0001f600", max_size=3) | st.sampled_from(["x" * 60, "x" * 61])
INTEGER_LABELS = st.integers(-3, 2**40)
LABEL_PARTS = st.one_of(
    [st.lists(st.lists(labels, max_size=12), min_size=1, max_size=5) for labels in (STRING_LABELS, INTEGER_LABELS)]
)


@given(LABEL_PARTS)
def test_encoding_in_parts_equals_encoding_at_once(parts):
    y = [label for part in parts for label in part]
    classes = sorted(set(y))
    for labels in (
        EncodedLabels.from_parts(EncodedLabels.from_values(part) for part in parts),
        EncodedLabels.from_values(y),
    ):
        assert labels.to_array().tolist() == y
        assert labels.classes.tolist() == classes
        assert labels.count_rows_per_class().tolist() == [y.count(label) for label in classes]
        assert labels.rank_within_class().tolist() == [y[:index].count(label) for index, label in enumerate(y)]
        assert labels.take_rows(slice(1, None, 2)).classes.tolist() == sorted(set(y[1::2]))


@pytest.mark.parametrize("dtype", [str, object, np.dtypes.StringDType(), bytes, np.float32, np.uint8])
def test_every_dtype_supports_concatenation_and_lookup(dtype):
    part = EncodedLabels(np.array(["1", "2"]).astype(dtype), np.array([1, 0, 1]))
    labels = EncodedLabels.from_parts([part, EncodedLabels.from_values(part.to_array())])
    assert labels.indices.tolist() == [1, 0, 1] * 2
    assert labels.find_class_indices(labels.classes).tolist() == [0, 1]
    assert labels.find_class_indices(labels.classes.tolist()).tolist() == [0, 1]


def test_results_do_not_depend_on_the_index_batch_size(monkeypatch):
    y = np.random.default_rng(0).integers(0, 30, 1000)
    expected_ranks = EncodedLabels.from_values(y).rank_within_class()
    expected_sample = EncodedLabels.from_values(y).sample_per_class(3)
    monkeypatch.setattr("bigface.execution.labels._INDEX_BATCH_SIZE", 64)
    labels = EncodedLabels.from_values(y)
    np.testing.assert_array_equal(labels.to_array(), y)
    np.testing.assert_array_equal(labels.count_rows_per_class(), np.bincount(y))
    np.testing.assert_array_equal(labels.rank_within_class(), expected_ranks)
    np.testing.assert_array_equal(labels.sample_per_class(3), expected_sample)


def test_unicode_normal_forms_of_a_label_are_one_class():
    composed = unicodedata.normalize("NFC", "Zoë")
    decomposed = unicodedata.normalize("NFD", "Zoë")
    parts = [EncodedLabels.from_values([decomposed, "Al", composed]), EncodedLabels.from_values([composed])]
    labels = EncodedLabels.from_parts(parts)
    assert labels.to_array().tolist() == [decomposed, "Al", decomposed, decomposed]
    assert labels.mask_rows(composed).tolist() == [True, False, True, True]


def test_one_long_label_does_not_pad_the_others():
    y = [f"p{row_index // 2}" for row_index in range(200_000)] + ["x" * 1000]
    assert measure_peak_bytes(lambda: EncodedLabels.from_values(y).to_array()) < 40e6
    assert EncodedLabels.from_values(y).to_array().tolist() == y


@pytest.mark.parametrize("query", ["George W Bush", "george_w_bush", "Goerge_W_Bush", "GeorgeWBush", "W_Bush"])
def test_unknown_label_error_suggests_the_closest_label(query):
    distractors = np.char.add("George_", np.arange(100_000).astype(str))
    labels = EncodedLabels.from_values(np.append(distractors, ["George_W_Bush", "George_Clooney", "Laura_Bush"]))
    with pytest.raises(bf.InputError, match="Did you mean 'George_W_Bush'"):
        labels.mask_rows(query)


def test_integer_label_matches_its_string():
    assert EncodedLabels.from_values([3, 14, 3]).mask_rows("14").tolist() == [False, True, False]


def test_unknown_label_error_lists_examples_if_no_label_is_similar():
    with pytest.raises(bf.InputError, match=r"'carol'.*names look like 3, 14"):
        EncodedLabels.from_values([3, 14, 3]).mask_rows([3, "carol"])
