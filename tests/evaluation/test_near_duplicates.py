"""Near-duplicate groups, and evaluation protocols that keep them together."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import bigface as bf
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.evaluation.options import ProtocolOptions
from bigface.evaluation.splitter import Splitter
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.linalg.near_duplicates import WORKING_BYTES, group_near_duplicates
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.near_duplicates import find_near_duplicates

PROTOCOLS = [{}, {"train_per_person": 3}, {"folds": 5}, {"folds": 2, "strangers": 0.2, "unseen": 0.2, "min_photos": 9}]


def generate_bursts(identity_count=20, bursts_per_identity=4, max_burst_size=6, seed=0):
    """Return shuffled synthetic embeddings, with the label and the burst index of each."""
    rng = np.random.default_rng(seed)
    burst_labels = np.repeat(np.arange(identity_count), bursts_per_identity)
    identity_means = rng.normal(size=(identity_count, 128))
    scenes = identity_means[burst_labels] + 0.7 * rng.normal(size=(len(burst_labels), 128))
    burst_sizes = rng.integers(1, max_burst_size + 1, len(scenes))
    bursts = rng.permutation(np.repeat(np.arange(len(scenes)), burst_sizes))
    noise = rng.uniform(0.02, 0.2, (len(scenes), 1))[bursts] * rng.normal(size=(len(bursts), 128))
    return scenes[bursts] + noise, burst_labels[bursts], bursts


def assert_same_partition(actual, expected):
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def create_splits(X, y, **options):
    dataset = LabeledDataset.from_input((X, y))
    splitter = Splitter(ProtocolOptions(**options), dataset)
    return list(splitter.with_near_duplicates(dataset.samples, Executor.from_memory_limit()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("identity_count", "bursts_per_identity"), [(20, 1), (20, 4), (2, 30), (1, 10)])
def test_bursts_are_grouped(identity_count, bursts_per_identity, seed):
    X, y, bursts = generate_bursts(identity_count, bursts_per_identity, seed=seed)
    assert_same_partition(group_near_duplicates(X, y), bursts)


@pytest.mark.parametrize(
    "transform",
    [lambda X: 1e-30 * X, lambda X: 1e30 * X, lambda X: X + 50 * np.sin(np.arange(128)), lambda X: np.tile(X, 9)],
    ids=["tiny", "huge", "offset", "wide"],
)
def test_groups_do_not_depend_on_scale_offset_or_dimension(transform):
    X, y, bursts = generate_bursts()
    assert_same_partition(group_near_duplicates(transform(X), y), bursts)


def test_chain_of_video_frames_is_one_group():
    X, y, bursts = generate_bursts(max_burst_size=1)
    frames = X[0] + np.cumsum(np.random.default_rng(1).normal(0, 0.07, (150, 128)), axis=0)
    groups = group_near_duplicates(np.vstack([X, frames]), np.append(y, [y[0]] * 150))
    assert_same_partition(groups, np.append(bursts, [bursts[0]] * 150))


@pytest.mark.parametrize("feature_count", [2, 8, 32, 128])
@pytest.mark.parametrize("noise_scale", [0.1, 0.3, 0.7])
def test_independent_samples_are_grouped_only_with_their_copies(feature_count, noise_scale):
    rng = np.random.default_rng(0)
    y = np.arange(200) // 10
    X = rng.normal(size=(20, feature_count))[y] + rng.normal(0, noise_scale, (200, feature_count))
    X[[1, 199]] = X[0]
    expected = np.arange(200)
    expected[1] = 0  # Row 199 has another label.
    assert_same_partition(group_near_duplicates(X, y), expected)


@pytest.mark.parametrize(("X", "expected"), [(np.zeros((0, 20)), []), (np.zeros((3, 20)), [0, 0, 0])])
def test_empty_and_constant_input_is_grouped(X, expected):
    assert group_near_duplicates(X, np.zeros(len(X), int)).tolist() == expected


def test_large_identity_is_grouped_in_bounded_memory():
    X, y, bursts = generate_bursts(identity_count=2, bursts_per_identity=600)
    tracemalloc.start()
    groups = group_near_duplicates(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < WORKING_BYTES + 4 * X.size
    assert len(set(zip(groups, bursts, strict=True))) == len(set(groups)) <= 1.02 * len(set(bursts))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_batches_of_identities_give_the_same_groups(convert, monkeypatch):
    monkeypatch.setattr("bigface.recognition.near_duplicates._MIN_BATCH_ROWS", 24)
    X, y, bursts = generate_bursts()
    row_indices = np.flatnonzero(y % 3 > 0)
    first_rows = find_near_duplicates(
        FeatureDataset.from_input(convert(X)),
        EncodedLabels.from_values(y),
        Executor.from_memory_limit("100MB"),
        row_indices,
    )
    assert first_rows.tolist() == [np.argmax(bursts == burst) for burst in bursts[row_indices]]


@pytest.mark.parametrize("options", [*PROTOCOLS, {"group": (0, 1, 2)}, {"split": ("train", "test", "test", "")}])
def test_no_split_divides_a_burst(options):
    X, y, bursts = generate_bursts()
    options = {name: np.resize(value, len(y)) if isinstance(value, tuple) else value for name, value in options.items()}
    splits = create_splits(X, y, **options)
    assert splits
    for split in splits:
        assert np.isin(y[split.probe_rows], y[split.train_rows]).any()
        assert not np.isin(bursts[split.probe_rows], bursts[np.append(split.train_rows, split.enroll_rows)]).any()


def test_folds_test_each_image_once_though_bursts_are_fewer():
    X, y, _ = generate_bursts(identity_count=2, bursts_per_identity=2)
    splits = create_splits(X, y, folds=10)
    assert sorted(np.concatenate([split.probe_rows for split in splits])) == list(range(len(y)))


def test_identity_with_two_bursts_is_always_tested():
    X, y, _ = generate_bursts(bursts_per_identity=2)
    for split in create_splits(X, y, train_per_person=3):
        assert np.bincount(y[split.train_rows]).max() == 3
        assert set(y[split.probe_rows]) >= set(np.flatnonzero(np.bincount(y) > 3))


@pytest.mark.parametrize("options", PROTOCOLS[:3])
def test_one_burst_per_identity_leaves_nothing_to_test(options):
    X, y, _ = generate_bursts(bursts_per_identity=1)
    with pytest.raises(bf.InputError, match=r"near-duplicates .* no image is left to test"):
        bf.evaluate((X, y), **options)


def test_accuracy_on_bursts_of_real_images_predicts_accuracy_on_new_images(pie):
    """The bursts are synthetic: each is one image with sensor noise and a change of exposure."""
    rng = np.random.default_rng(0)
    labels = pie.get_encoded_labels()
    ranks = labels.rank_within_class(rng.permutation(len(labels)))
    images = pie.images.compute()
    row_indices = np.repeat(np.flatnonzero(ranks < 2), 4)
    noisy = images[row_indices] * rng.normal(1, 0.03, (len(row_indices), 1, 1)) + rng.normal(
        0, 2, images[row_indices].shape
    )
    X = noisy.clip(0, 255).astype(np.uint8)
    y = labels.indices[row_indices]
    result = bf.evaluate((X, y), repeats=2)
    new_mask = (ranks >= 2) & (ranks < 12)
    first_burst_mask = ranks[row_indices] == 0
    expected = bf.evaluate(
        (X[first_burst_mask], y[first_burst_mask]), probes=(images[new_mask], labels.indices[new_mask])
    )
    print(result.mean["rank1"], expected.mean["rank1"])
    assert result.mean["rank1"] == pytest.approx(expected.mean["rank1"], abs=0.12)
    assert result.to_json()["near_duplicates"] == pytest.approx(3 * 2 * 68, abs=10)
    assert "near-duplicates" in result.protocol


def test_distinct_real_images_are_rarely_grouped(orl):
    first_rows = find_near_duplicates(
        FeatureDataset.from_input(orl), orl.get_encoded_labels(), Executor.from_memory_limit()
    )
    assert len(set(first_rows)) >= 0.98 * len(orl)
