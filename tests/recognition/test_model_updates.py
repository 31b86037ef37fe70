"""Using a model while it, or its store, is edited."""

import copy
import errno
import gc
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import read_all_files, write_images
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from source_directory import count_calls

import bigface as bf
from bigface.execution.executor import Executor
from bigface.recognition.gallery import Gallery
from bigface.recognition.persistence.model_store import open_for_command, update_model
from bigface.recognition.updates import apply_update
from bigface.storage import local
from bigface.storage.store import VersionedStore

FEATURE_COUNT = 32
SMALL_BUDGET = "40MB"  # The gallery of `large_store` does not fit in this budget.


def generate_embeddings(identity, count=3, seed=0):
    """Return synthetic embeddings of one identity, far from those of every other."""
    noise = np.random.default_rng([identity, seed, 1]).normal(0, 0.1, (count, FEATURE_COUNT))
    return (np.random.default_rng(identity).normal(size=FEATURE_COUNT) + noise).astype(np.float32)


def generate_labeled_embeddings(identities, count=3):
    """Return ``count`` embeddings of each identity, and their labels."""
    embeddings = np.vstack([generate_embeddings(identity, count) for identity in identities])
    return embeddings, np.repeat([f"person-{identity}." for identity in identities], count)


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "model"
    bf.save(
        bf.Recognizer("none", match="nearest", memory="200MB").fit(*generate_labeled_embeddings(range(600), 150)), path
    )
    return path


@pytest.fixture
def large_model_path(large_store, tmp_path):
    return shutil.copytree(large_store, tmp_path / "model")


def read_all_bytes(directory):
    return b"".join(read_all_files(directory).values())


def test_loaded_model_is_independent_of_its_store_and_its_pickle_of_the_spill_file(large_model_path, cli, tmp_path):
    loaded = bf.load(large_model_path, memory=SMALL_BUDGET)
    assert loaded.model_.matcher.gallery.resident_bytes == 0
    new_faces = bf.FaceSet.from_arrays(*generate_labeled_embeddings([700]), tmp_path / "new")
    updates = [
        lambda: cli("enroll", large_model_path, new_faces.path),
        lambda: cli("remove", large_model_path, "person-5."),
        lambda: bf.save(bf.Recognizer().fit(*generate_labeled_embeddings(range(3))), large_model_path, overwrite=True),
        lambda: shutil.rmtree(large_model_path),
    ]
    for update in updates:
        update()
        assert loaded.predict(generate_embeddings(5, seed=1)).tolist() == ["person-5."] * 3
    pickled = pickle.dumps(loaded)
    open_file_count = psutil.Process().num_fds()
    del loaded
    gc.collect()
    assert psutil.Process().num_fds() < open_file_count
    assert pickle.loads(pickled).predict(generate_embeddings(599, seed=1)).tolist() == ["person-599."] * 3


def test_command_raises_store_error_if_its_gallery_is_erased(large_model_path, cli):
    executor = Executor.from_memory_limit(SMALL_BUDGET)
    with pytest.raises(bf.StoreError, match="reload"), open_for_command(large_model_path, executor) as checkpoint:
        cli("remove", large_model_path, "person-5.")
        checkpoint.model.matcher.predict(generate_embeddings(5), executor)


@pytest.mark.parametrize(("batch_count", "pass_count"), [(1, 1), (5, 2)])
def test_a_command_copies_a_large_gallery_only_for_repeated_searches(
    batch_count, pass_count, synthetic_dataset, cli, chunk_read_counts, tmp_path, monkeypatch
):
    images, labels = synthetic_dataset
    bf.save(bf.Recognizer("srda").fit(images, labels), tmp_path / "model")
    paths = write_images(tmp_path / "photos", images[:batch_count], labels[:batch_count])
    monkeypatch.setattr("bigface.recognition.persistence.model_store._MAX_ALWAYS_COPIED_BYTES", 0)
    monkeypatch.setattr("bigface.recognition.inputs._BATCH_BYTES", 1)
    copies = count_calls(monkeypatch, Gallery, "copy_from_store")
    results = cli("identify", tmp_path / "model", *paths, "--json").lines
    assert [result["person"] for result in results] == labels[:batch_count].tolist()
    assert set(chunk_read_counts.values()) == {pass_count} and len(copies) == pass_count - 1


def test_edits_of_different_recognizers_run_concurrently(monkeypatch):
    barrier = threading.Barrier(2, timeout=20)
    recognizers = [bf.Recognizer().fit(*generate_labeled_embeddings(range(4))) for _ in range(2)]

    def apply_update_after_barrier(*args):
        barrier.wait()
        return apply_update(*args)

    monkeypatch.setattr("bigface.recognition.recognizer.apply_update", apply_update_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        identity_counts = list(pool.map(lambda recognizer: len(recognizer.remove("person-1.").classes_), recognizers))
    assert identity_counts == [3, 3]


def test_saving_an_edit_writes_only_changed_segments(large_model_path):
    for update, max_fraction in [
        (lambda model: model.enroll(*generate_labeled_embeddings([700])), 0.03),
        (lambda model: model.remove("person-5."), 0.7),
    ]:
        before = read_all_files(large_model_path)
        bf.save(update(bf.load(large_model_path)), large_model_path)
        written_bytes = sum(len(data) for path, data in read_all_files(large_model_path).items() if path not in before)
        assert 0 < written_bytes < max_fraction * sum(map(len, before.values()))


def test_saving_a_stale_model_raises_store_error(tmp_path, cli):
    path = tmp_path / "model"
    bf.save(bf.Recognizer().fit(*generate_labeled_embeddings(range(5))), path)
    first = bf.load(path)
    untouched = bf.load(path)
    cli("remove", path, "person-1.")
    for stale in (first.enroll(*generate_labeled_embeddings([8])), untouched):
        with pytest.raises(bf.StoreError, match="Load it again"):
            bf.save(stale, path)
    assert "person-1." not in bf.load(path).classes_
    recognizer = bf.load(path)
    for identity in (8, 9):
        before = dict(vars(recognizer.enroll(*generate_labeled_embeddings([identity]))))
        bf.save(recognizer, path)
        assert vars(recognizer) == before
    bf.save(bf.Recognizer().fit(*generate_labeled_embeddings(range(3))), path, overwrite=True)
    with pytest.raises(bf.StoreError, match="Load it again"):
        bf.save(recognizer.enroll(*generate_labeled_embeddings([10])), path)
    bf.save(untouched, path)  # Replacing an unedited model with an earlier training is not a conflict.
    bf.save(recognizer, path, overwrite=True)
    assert "person-10." in bf.load(path).classes_


@pytest.mark.parametrize("method", ["auto", "srda"])
def test_concurrent_enrollments_are_all_kept(method):
    recognizer = bf.Recognizer(method).fit(*generate_labeled_embeddings(range(12)))
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda identity: recognizer.enroll(*generate_labeled_embeddings([identity])).identify(
                    generate_embeddings(0)
                ),
                range(20, 36),
            )
        )
    assert len(recognizer.classes_) == 28


@pytest.mark.parametrize("command", [("remove", "person-1."), ("compact",)])
def test_next_command_vacuums_a_removal_that_was_interrupted_after_its_commit(command, tmp_path, cli, monkeypatch):
    bf.save(bf.Recognizer().fit(*generate_labeled_embeddings(range(12))), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(VersionedStore, "vacuum_segments", lambda *_: None)
        cli("remove", tmp_path, "person-1.")
    assert b"person-1." in read_all_bytes(tmp_path)
    cli(command[0], tmp_path, *command[1:])
    assert b"person-1." not in read_all_bytes(tmp_path)
    assert generate_embeddings(1)[0].tobytes() not in read_all_bytes(tmp_path)


@pytest.mark.parametrize("max_write_count", range(0, 24, 4))
def test_full_disk_leaves_the_store_unchanged(max_write_count, tmp_path, cli, monkeypatch):
    bf.save(bf.Recognizer().fit(*generate_labeled_embeddings(range(12))), tmp_path / "model")
    new_faces = bf.FaceSet.from_arrays(*generate_labeled_embeddings([70]), tmp_path / "new")
    before = read_all_files(tmp_path / "model")
    write_file = local._write
    remaining_writes = iter(range(max_write_count))

    def write_until_disk_is_full(path, data):
        write_file(path, data if next(remaining_writes, None) is not None else b"")
        if not path.stat().st_size:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(local, "_write", write_until_disk_is_full)
    cli("enroll", tmp_path / "model", new_faces.path).assert_fails("No space")
    assert read_all_files(tmp_path / "model") == before


class ModelEditMachine(RuleBasedStateMachine):
    """Two recognizers and their store, each modeled by a dictionary from a label to the identities merged in it."""

    parameters: dict
    index = st.sampled_from([0, 1])
    label = st.sampled_from([f"person-{identity}." for identity in range(8, 16)])

    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp())
        self.unused_identities = iter(range(100, 1000))
        bf.save(bf.Recognizer(**self.parameters).fit(*generate_labeled_embeddings(range(12))), self.path)
        self.stored = {f"person-{identity}.": [identity] for identity in range(12)}
        self.recognizers = [bf.load(self.path), bf.load(self.path)]
        self.expected = [copy.deepcopy(self.stored), copy.deepcopy(self.stored)]
        # The identifiers of the edits that the store and each recognizer have.
        self.stored_history = ()
        self.histories = [(), ()]
        self.edit_ids = iter(range(1000))

    def teardown(self):
        shutil.rmtree(self.path)

    def record_edit(self, index):
        self.histories[index] += (next(self.edit_ids),)

    @rule(index=index, label=label)
    def enroll(self, index, label):
        identity = next(self.unused_identities)
        self.recognizers[index].enroll(generate_embeddings(identity), label)
        self.expected[index].setdefault(label, []).append(identity)
        self.record_edit(index)

    @rule(index=index, label=label)
    def remove(self, index, label):
        if self.expected[index].pop(label, None):
            self.recognizers[index].remove(label)
            self.record_edit(index)
        else:
            with pytest.raises(bf.InputError, match="Unknown person"):
                self.recognizers[index].remove(label)

    @rule(index=index, old=label, new=label)
    def rename(self, index, old, new):
        identities = self.expected[index].pop(old, None)
        if identities:
            self.expected[index].setdefault(new, []).extend(identities)
            self.recognizers[index].rename(old, new)
            self.record_edit(index)

    @rule(index=index)
    def save(self, index):
        if self.histories[index][: len(self.stored_history)] == self.stored_history:
            bf.save(self.recognizers[index], self.path)
            self.stored = copy.deepcopy(self.expected[index])
            self.stored_history = self.histories[index]
        else:
            with pytest.raises(bf.StoreError, match="undo"):
                bf.save(self.recognizers[index], self.path)

    @rule(index=index, memory=st.sampled_from([None, "30MB"]))
    def load(self, index, memory):
        self.recognizers[index] = bf.load(self.path, memory)
        self.expected[index] = copy.deepcopy(self.stored)
        self.histories[index] = self.stored_history

    @rule(index=index)
    def copy_through_pickle(self, index):
        self.recognizers[index] = pickle.loads(pickle.dumps(self.recognizers[index]))

    @precondition(lambda self: len(self.stored) > 9)
    @rule()
    def remove_from_store(self):
        label = max(self.stored, key=lambda label: int(label[7:-1]))
        del self.stored[label]
        executor = Executor.from_memory_limit()
        update_model(self.path, lambda model: model.with_removed(label, (), executor), executor)
        self.stored_history += (next(self.edit_ids),)

    @invariant()
    def check_models_match_dictionaries(self):
        for recognizer, expected in zip(
            [*self.recognizers, bf.load(self.path)], [*self.expected, self.stored], strict=True
        ):
            assert recognizer.classes_.tolist() == sorted(expected)
            assert recognizer.model_.matcher.gallery.image_count == 3 * sum(map(len, expected.values()))
            unmerged = {label: identities[0] for label, identities in expected.items() if len(identities) == 1}
            probes = np.vstack([generate_embeddings(identity, 1, seed=1) for identity in unmerged.values()])
            assert recognizer.predict(probes).tolist() == list(unmerged)
            assert np.isfinite(recognizer.threshold_)
        stored_bytes = read_all_bytes(self.path)
        labels = [f"person-{identity}." for identity in range(16)]
        assert all((label.encode() in stored_bytes) == (label in self.stored) for label in labels)


@pytest.mark.parametrize("parameters", [{}, {"method": "srda"}, {"method": "none", "match": "centre"}], ids=str)
@pytest.mark.parametrize("spills_to_disk", [False, True])
def test_any_sequence_of_edits_agrees_with_a_dictionary(parameters, spills_to_disk, monkeypatch):
    monkeypatch.setattr("bigface.recognition.gallery._MAX_SHARD_ROWS", 10)
    if spills_to_disk:
        monkeypatch.setattr("bigface.recognition.gallery_shards.can_fit_in_memory", lambda *_: False)
    monkeypatch.setattr(ModelEditMachine, "parameters", parameters, raising=False)
    run_state_machine_as_test(ModelEditMachine, settings=settings(max_examples=6, stateful_step_count=20))
