"""A new training never discards the edits of a stored model by default."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_all_files

import bigface as bf
from bigface.recognition.lineage import Lineage

FIXTURES = Path(__file__).parents[1] / "fixtures"


def generate_embeddings(identities, image_count=3):
    """Return synthetic embeddings and their labels."""
    noise = np.random.default_rng(0).normal(0, 0.1, (image_count, 32))
    embeddings = np.vstack([np.random.default_rng(identity).normal(size=32) + noise for identity in identities])
    return embeddings, np.repeat([f"p{identity}" for identity in identities], image_count)


def swap_labels(recognizer):
    return recognizer.rename("p0", "other").rename("p1", "p0").rename("other", "p1")


EDITS = {
    "enroll": (lambda recognizer: recognizer.enroll(*generate_embeddings([9])), "lose 'p9'"),
    "enroll more": (lambda recognizer: recognizer.enroll(*generate_embeddings([1])), "images of 'p1'"),
    "remove": (lambda recognizer: recognizer.remove("p1"), "add 'p1'"),
    "remove image": (lambda recognizer: recognizer.remove(photos="p2/0.png"), "images of 'p2'"),
    "rename": (lambda recognizer: recognizer.rename("p1", "ann"), "lose 'ann'; add 'p1'"),
    "merge": (lambda recognizer: recognizer.rename("p1", "p2"), "add 'p1'"),
    "swap": (swap_labels, "images of 'p0', 'p1'"),
}


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    embeddings, labels = generate_embeddings(range(5))
    files = [f"{label}/{index % 3}.png" for index, label in enumerate(labels)]
    return bf.FaceSet.from_arrays(embeddings, labels, tmp_path_factory.mktemp("faces"), columns={"file": files})


def fit_recognizer(faces):
    return bf.Recognizer("none").fit(faces)


@pytest.mark.parametrize(("edit", "effect"), EDITS.values(), ids=EDITS)
def test_new_training_is_rejected_unless_it_repeats_the_edit(edit, effect, faces, cli, tmp_path, monkeypatch):
    for _ in range(2):
        bf.save(edit(fit_recognizer(faces)), tmp_path)
    original_files = read_all_files(tmp_path)
    for replacement in (fit_recognizer(faces), fit_recognizer(faces).remove("p4")):
        with pytest.raises(bf.StoreError, match=effect):
            bf.save(replacement, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            "bigface.recognition.training.screened_training.execute_plan", lambda *_: pytest.fail("Training started.")
        )
        cli("train", faces.path, tmp_path).assert_fails(effect, "--overwrite")
    assert read_all_files(tmp_path) == original_files
    assert cli("train", faces.path, tmp_path, "--method", "none", "--overwrite").code == 0
    assert bf.load(tmp_path).classes_.tolist() == faces.people.tolist()


def test_an_unedited_model_is_replaced_even_after_compaction(faces, cli, tmp_path):
    exit_codes = [cli(*command).code for command in [("train", faces.path, tmp_path), ("compact", tmp_path)] * 2]
    assert exit_codes == [0] * 4


def test_new_training_without_the_removed_identity_is_accepted(faces, tmp_path):
    bf.save(fit_recognizer(faces).remove("p4"), tmp_path)
    bf.save(bf.Recognizer("none").fit(*generate_embeddings([0, 1, 2, 3, 7])), tmp_path)
    assert "p7" in bf.load(tmp_path).classes_


def test_a_repeated_script_does_not_discard_later_edits(faces, tmp_path):
    edit, _ = EDITS["enroll"]
    bf.save(edit(fit_recognizer(faces)), tmp_path)
    bf.save(edit(bf.load(tmp_path)), tmp_path)
    with pytest.raises(bf.StoreError, match="images of 'p9'"):
        bf.save(edit(fit_recognizer(faces)), tmp_path)


def test_an_estimator_does_not_replace_an_edited_recognizer(faces, tmp_path):
    bf.save(fit_recognizer(faces).rename("p1", "ann"), tmp_path)
    with pytest.raises(bf.StoreError):
        bf.save(bf.SRDA().fit(faces), tmp_path)
    bf.save(bf.SRDA().fit(faces), tmp_path, overwrite=True)
    assert isinstance(bf.load(tmp_path), bf.SRDA)


@pytest.mark.parametrize("name", ["enroll", "remove", "remove image", "swap"])
def test_edits_without_recorded_identities_are_protected(name, faces, tmp_path, monkeypatch):
    """As after a bulk enrollment, or in format 2."""
    edit, _ = EDITS[name]
    with monkeypatch.context() as patch:
        patch.setattr("bigface.recognition.lineage._MAX_EDITED_KEYS", 0)
        bf.save(edit(fit_recognizer(faces)), tmp_path)
    with pytest.raises(bf.StoreError, match="--overwrite"):
        bf.save(fit_recognizer(faces), tmp_path)
    bf.save(edit(fit_recognizer(faces)), tmp_path)


def test_a_format_2_model_counts_as_edited_if_it_has_several_states(faces, tmp_path):
    assert Lineage.from_json({"training": "a", "states": ["a", "b"]}).edited_keys is None
    path = shutil.copytree(FIXTURES / "format-2/network", tmp_path / "model")
    bf.save(fit_recognizer(faces), path)
    assert bf.load(path).classes_.tolist() == faces.people.tolist()


@pytest.mark.parametrize("container", [np.array, pd.Series, pd.Index, set, iter, dict.fromkeys])
def test_remove_takes_any_iterable(container, faces):
    recognizer = fit_recognizer(faces).remove(container(["p4"]), photos=container(["p0/1.png", "p1/2.png"]))
    expected = set(faces.select(["p0", "p1", "p2", "p3"]).files().tolist()) - {"p0/1.png", "p1/2.png"}
    assert set(recognizer.model_.matcher.gallery.file_names.tolist()) == expected
    assert len(recognizer.remove("p3", photos=container([])).classes_) == 3


def test_every_command_reports_an_unknown_threshold(faces, cli, tmp_path):
    assert "--threshold" in cli("train", faces.path, tmp_path, "--method", "srda").out
    info = cli("info", tmp_path, "--json").json
    assert (info["threshold"], info["false_accept"], info["needs_threshold"]) == (None, None, True)
    assert "needs --threshold" in cli("verify", tmp_path, faces.path, faces.path).out
    assert "--threshold" in cli("identify", tmp_path, faces.path).err
    assert cli("identify", tmp_path, faces.path, "--threshold", 0.5, "--json").lines[0]["person"] == "p0"
