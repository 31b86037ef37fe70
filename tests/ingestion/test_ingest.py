"""Ingesting directories, archives and array files."""

import os
import shutil
import tarfile
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
import zarr
from helpers import read_all_files, write_images
from PIL import Image
from processes import measure_command_peak
from scipy import sparse
from source_directory import count_calls

import bigface as bf
from bigface.photos.crop_resizer import CropResizer
from bigface.storage.addresses import resolve_location

IMAGES = bf.synthetic_faces(3, 4, size=(14, 16))[0]
LABELS = np.repeat(["007", "7", "Ann Lee"], 4)


@pytest.fixture
def source(tmp_path):
    write_images(tmp_path / "photos", IMAGES, LABELS)
    return tmp_path / "photos"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "faces"


@pytest.fixture
def decode_calls(monkeypatch):
    return count_calls(monkeypatch, CropResizer, "resize_image")


def read_labeled_pixels(faces):
    """Return the label and the pixel bytes of each row, sorted."""
    return sorted(zip(faces.labels.tolist(), (image.tobytes() for image in faces.images.compute()), strict=True))


def assert_has_all_images(faces, labels=LABELS):
    assert read_labeled_pixels(faces) == sorted(
        zip(labels.tolist(), (image.tobytes() for image in IMAGES), strict=True)
    )


def test_directory_per_label_includes_subdirectories_and_ignores_non_images(source, store):
    (source / "7/2020/june").mkdir(parents=True)
    (source / "7/1.png").rename(source / "7/2020/june/no suffix")
    (source / "7/loop").symlink_to(source / "7")
    non_image_names = [".DS_Store", "7/._2.png", "7/Thumbs.db", "README", "7/notes.TXT", "007/NOTES", "7/clip.mov"]
    for name in non_image_names:
        (source / name).write_text("not a photo")
    faces = bf.ingest(source, store)
    assert_has_all_images(faces)
    assert (faces.dtype, faces.shape, faces.report.passed_over) == (np.uint8, (12, 16, 14), len(non_image_names))


def test_store_inside_its_source_is_not_ingested(source):
    bf.ingest(source, source / "faces.zarr")
    assert_has_all_images(bf.ingest(source, source / "faces.zarr", append=True))


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("has_root_directory", [False, True])
def test_archive_gives_the_same_rows_as_its_directory(source, store, archive_format, has_root_directory):
    (source / "README").write_text("about")
    directories = (source.parent, "photos") if has_root_directory else (source,)
    archive = shutil.make_archive(source.parent / "a", archive_format, *directories)
    assert_has_all_images(bf.ingest(archive, store))
    assert bf.ingest(source, store, append=True).report.added == 0


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_is_an_error(source, store, archive_format):
    archive = shutil.make_archive(source.parent / "a", archive_format, source)
    if archive_format == "tar":  # Truncate between two members, which tarfile alone does not detect.
        with tarfile.open(archive) as tar:
            os.truncate(archive, tar.getmembers()[8].offset)
    else:
        os.truncate(archive, os.stat(archive).st_size // 2)  # noqa: PTH116
    with pytest.raises(bf.InputError, match="truncated"):
        bf.ingest(archive, store, skip_bad=True)


def test_zip_names_from_windows_and_macos_are_normalized(source, store, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(source / "7/1.png", "top\\Zoe__\\1.png")
        archive.write(source / "7/2.png", "top/Zo\u00eb/2.png")
        archive.write(source / "7/3.png", "top/Al/3.png")
        archive.writestr("__MACOSX/top/Al/._3.png", "fork")
    # macOS writes UTF-8, decomposed, and does not set the flag that says so.
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"Zoe__", "Zoe\u0308".encode()))
    assert bf.ingest(tmp_path / "a.zip", store).labels.tolist() == ["Zo\u00eb", "Zo\u00eb", "Al"]


def test_dot_components_in_zip_member_paths_are_resolved(source, store, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("../ann/1.png", "ann/../bob/2.png", "/cy/./3.png"):
            archive.writestr(name, (source / "7" / name[-5:]).read_bytes())
    assert bf.ingest(tmp_path / "a.zip", store).column("file").tolist() == ["ann/1.png", "bob/2.png", "cy/3.png"]


def test_large_zip_members_stay_within_the_memory_budget(source, store):
    archive = shutil.make_archive(source.parent / "a", "zip", source)
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        for index, megabytes in enumerate([120, 120, 120, 500]):
            with zip_file.open(f"7/huge{index}.jpg", "w") as member:
                member.writelines([bytes(10**6)] * megabytes)
    assert measure_command_peak("ingest", archive, store, "--skip-bad", "--memory", "550MB") < 550e6
    assert_has_all_images(bf.FaceSet.open(store))


def test_unicode_normal_forms_of_a_label_are_one_identity(tmp_path, store):
    write_images(tmp_path / "p", IMAGES[:2], [unicodedata.normalize(form, "Jos\u00e9") for form in ("NFC", "NFD")])
    assert bf.ingest(tmp_path / "p", store).people.tolist() == ["Jos\u00e9"]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("subject01.happy", "subject01"),
        ("subject01.happy.gif", "subject01"),
        ("George_W_Bush_0001.JPG", "George_W_Bush"),
        ("john.smith-2.png", "john.smith"),
        ("alice (3).png", "alice"),
        ("s1_10.pgm", "s1"),
        ("Imgard_1.png", "Imgard"),
        ("IMG_0001.png", None),
        ("IMG_20240101_120000.png", None),
        ("john.smith.png", None),
        ("12.png", None),
    ],
)
def test_flat_directory_takes_labels_from_file_names(tmp_path, store, name, label):
    (tmp_path / "flat").mkdir()
    Image.fromarray(IMAGES[0]).save(tmp_path / "flat" / name, "PNG")
    if label:
        assert bf.ingest(tmp_path / "flat", store).labels.tolist() == [label]
    else:
        with pytest.raises(bf.InputError, match="--pattern"):
            bf.ingest(tmp_path / "flat", store)


def test_pattern_extracts_the_label_and_columns(source, store):
    faces = bf.ingest(source, store, pattern=r"(?P<camera>[^/]+)/(?P<person>\d)\.png")
    assert faces.labels.tolist() == list("1234") * 3
    assert faces.column("camera").tolist() == LABELS.tolist()


def test_ambiguous_directory_layouts_are_rejected(source, store, tmp_path):
    shutil.copytree(source, tmp_path / "outer/inner")
    with pytest.raises(bf.InputError, match=r"sub-folders of .*inner"):
        bf.ingest(tmp_path / "outer", store)
    for split in ("train", "test"):
        shutil.copytree(source, tmp_path / "splits" / split)
    with pytest.raises(bf.InputError, match="looks like a split"):
        bf.ingest(tmp_path / "splits", store)


BAD_FILES = {
    "7/cut.png": lambda valid_data: valid_data[:-60],
    "7/empty.jpg": lambda valid_data: b"",
    "7/phone.HEIC": lambda valid_data: b"\0\0\0\x18ftypheic" + bytes(64),
    "7/page.jpg": lambda valid_data: b"<html>Not found</html>",
    "7/unknown": lambda valid_data: bytes(range(256)),
    "loose.png": lambda valid_data: valid_data,
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_fails_the_ingest_unless_skipped(source, store, cli, name):
    (source / name).write_bytes(BAD_FILES[name]((source / "7/1.png").read_bytes()))
    cli("ingest", source, store).assert_fails(name, "--skip-bad")
    assert not store.exists()
    result = cli("ingest", source, store, "--skip-bad", "--json")
    assert [skipped["file"] for skipped in result.json["skipped"]] == [name]
    assert name in result.err
    assert_has_all_images(bf.FaceSet.open(store))


def test_identical_images_are_kept_and_reported(source, store):
    shutil.copy(source / "7/1.png", source / "Ann Lee/copy.png")
    faces = bf.ingest(source, store)
    assert (len(faces), faces.report.duplicates) == (13, [["7/1.png", "Ann Lee/copy.png"]])


def test_append_adds_only_new_images(source, store, tmp_path, decode_calls):
    bf.ingest(source, store, size="6x8", append=True)
    before = read_all_files(store)
    decode_calls.clear()
    assert bf.ingest(source, store, append=True).report.already_present == 12
    assert not decode_calls
    assert bf.ingest(shutil.copytree(source, tmp_path / "moved"), store, append=True).report.added == 0
    assert read_all_files(store) == before
    # Another source may use the same file names.
    write_images(tmp_path / "day2", 255 - IMAGES[:2], ["7", "8"])
    assert bf.ingest(tmp_path / "day2", store, append=True).shape == (14, 8, 6)
    with pytest.raises(bf.InputError, match=r"size=\(6, 8\), not \(9, 9\)"):
        bf.ingest(source, store, size=9, append=True)
    with pytest.raises(FileExistsError):
        bf.ingest(source, store)


def test_removed_identity_is_excluded_until_restored(source, store, tmp_path):
    faces = bf.ingest(source, store).remove("7")
    for _ in range(2):
        for source_path in (source, shutil.copytree(source, tmp_path / "copy", dirs_exist_ok=True)):
            report = bf.ingest(source_path, store, append=True).report
            assert (report.added, report.removed_earlier) == (0, 4)
        faces.compact()
    assert_has_all_images(bf.ingest(source, store, append=True, restore=True))


def test_interrupted_ingest_commits_nothing_and_resumes(source, store, monkeypatch, decode_calls):
    monkeypatch.setattr("bigface.ingestion.image_ingester._MAX_BATCH_SIZE", 4)
    (source / "Ann Lee/9.png").write_bytes(b"")
    with pytest.raises(bf.InputError):
        bf.ingest(source, store)
    with pytest.raises(FileNotFoundError, match="never finished"):
        bf.FaceSet.open(store)
    (source / "Ann Lee/9.png").unlink()
    Image.fromarray(IMAGES[-1]).save(source / "Ann Lee/4.png", compress_level=0)
    decode_calls.clear()
    assert_has_all_images(bf.ingest(source, store))
    assert len(decode_calls) == 1


def test_concurrent_ingests_of_one_source_add_it_once(source, store):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: bf.ingest(source, store, append=True), range(3)))
    assert_has_all_images(bf.FaceSet.open(store))


INTEGER_LABELS = np.repeat([1, 2, 3], 4)
COLUMN_MAJOR_ROWS = IMAGES.transpose(0, 2, 1).reshape(12, -1)


@pytest.mark.parametrize(
    "variables",
    [
        {"fea": COLUMN_MAJOR_ROWS, "gnd": INTEGER_LABELS[:, None].astype(float)},
        {"X": COLUMN_MAJOR_ROWS.astype(float), "Y": INTEGER_LABELS},
        {"X": COLUMN_MAJOR_ROWS.T, "y": INTEGER_LABELS},
        {"images": IMAGES.transpose(1, 2, 0), "labels": INTEGER_LABELS},
    ],
)
def test_matlab_images_are_upright_in_every_layout(variables, tmp_path, store):
    scipy.io.savemat(tmp_path / "a.mat", variables)
    assert_has_all_images(bf.ingest(tmp_path / "a.mat", store, size=(14, 16)), INTEGER_LABELS)


def test_matlab_text_labels_and_sparse_or_dense_embeddings_are_read(tmp_path):
    embeddings = np.random.default_rng(0).normal(size=(12, 16))
    for index, (samples, labels) in enumerate(
        [(embeddings, LABELS), (sparse.csc_array(embeddings), LABELS.astype(object))]
    ):
        scipy.io.savemat(tmp_path / "a.mat", {"fea": samples, "gnd": labels})
        faces = bf.ingest(tmp_path / "a.mat", tmp_path / str(index))
        assert faces.labels.tolist() == LABELS.tolist()
        assert abs(faces.images.compute() - samples).max() == 0


def test_numpy_and_zarr_files_are_ingested(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    np.save(tmp_path / "f.npy", np.asfortranarray(IMAGES))
    np.save(tmp_path / "y.npy", LABELS)
    (tmp_path / "y.txt").write_text("\r\n".join(LABELS) + "\r\n\r\n", "utf-8-sig")
    np.savez_compressed(tmp_path / "a.npz", X=IMAGES, y=LABELS)
    zarr.create_array(tmp_path / "x.zarr", data=IMAGES, chunks=(5, 7, 7))
    group = zarr.open_group(tmp_path / "g.zarr", zarr_format=2)
    group["images"] = IMAGES
    group["labels"] = LABELS
    cases = [
        ("x.npy", tmp_path / "y.npy"),
        ("f.npy", tmp_path / "y.txt"),
        ("a.npz", None),
        ("x.zarr", LABELS),
        ("g.zarr", None),
        ("store1", None),
    ]
    for index, (source_name, labels) in enumerate(cases):
        assert_has_all_images(bf.ingest(tmp_path / source_name, tmp_path / f"store{index}", labels=labels))
        assert bf.ingest(tmp_path / source_name, tmp_path / "store0", labels=labels, append=True).report.added == 0
    assert bf.ingest(tmp_path / "a.npz", tmp_path / "small", size=(6, 8)).shape == (12, 8, 6)
    sparse.save_npz(tmp_path / "s.npz", sparse.eye_array(12, format="csr"))
    assert bf.ingest(tmp_path / "s.npz", tmp_path / "sparse", labels=LABELS).info()["sparse"]


def test_one_long_label_does_not_pad_the_others(tmp_path, store):
    np.save(tmp_path / "x.npy", np.arange(200_000, dtype=np.float32)[:, None])
    labels = ["x" * 1000, *(f"person {index}" for index in range(1, 200_000))]
    (tmp_path / "y.txt").write_text("\n".join(labels))
    assert measure_command_peak("ingest", tmp_path / "x.npy", store, "--labels", tmp_path / "y.txt") < 300e6
    assert measure_command_peak("info", store) < 300e6
    assert bf.FaceSet.open(store).labels.tolist() == labels


def test_invalid_array_files_raise_specific_errors(tmp_path, store):
    np.save(tmp_path / "bare.npy", IMAGES)
    np.savez(tmp_path / "objects.npz", X=IMAGES, y=LABELS.astype(object))
    np.savez(tmp_path / "odd.npz", pictures=IMAGES)
    (tmp_path / "junk.mat").write_bytes(b"junk" * 100)
    (tmp_path / "list.xlsx").write_bytes(b"PK")
    messages = {
        "bare.npy": "--labels",
        "objects.npz": "never loaded",
        "odd.npz": "holds pictures",
        "junk.mat": "cannot be read",
        "list.xlsx": "saved as CSV",
        "nowhere": "does not exist",
    }
    for name, message in messages.items():
        with pytest.raises(bf.InputError, match=f"{name}.*{message}"):
            bf.ingest(tmp_path / name, store)


def test_every_source_kind_is_ingested_from_s3(source, tmp_path, s3):
    (source / "list.csv").write_text(
        "".join(f"{name}/{index % 4 + 1}.png;{name}\n" for index, name in enumerate(LABELS))
    )
    for archive_format in ("zip", "gztar"):
        shutil.make_archive(tmp_path / "a", archive_format, source)
    np.savez(tmp_path / "a.npz", X=IMAGES, y=LABELS)
    np.save(tmp_path / "x.npy", IMAGES)
    scipy.io.savemat(tmp_path / "a.mat", {"X": IMAGES.transpose(1, 2, 0), "Y": LABELS})
    group = zarr.open_group(tmp_path / "g.zarr")
    group["X"] = IMAGES
    group["y"] = LABELS.astype(np.dtypes.StringDType())
    resolve_location(s3).write_new(
        {str(path.relative_to(tmp_path)): data for path, data in read_all_files(tmp_path).items()}
    )
    for index, source_name in enumerate(
        ["photos", "photos/list.csv", "a.zip", "a.tar.gz", "a.npz", "a.mat", "g.zarr", "x.npy"]
    ):
        assert_has_all_images(
            bf.ingest(f"{s3}/{source_name}", f"{s3}/store{index}", labels=LABELS if source_name == "x.npy" else None)
        )
    assert bf.ingest(f"{s3}/photos", f"{s3}/store0", append=True).version == 1


def test_s3_errors_name_the_cause_without_leaking_secrets(s3, monkeypatch, cli):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    result = cli("info", s3)
    result.assert_fails(s3, "credentials")
    assert "a-wrong-secret" not in result.err
    result = cli("info", "s3://key:pass/word@faces/x")
    result.assert_fails("environment")
    assert "pass" not in result.err


def test_long_ingest_uses_processes_and_preserves_order(tmp_path, store, monkeypatch, decode_calls):
    monkeypatch.setattr(CropResizer, "images_per_task", 2)
    images, labels = bf.synthetic_faces(10, 10, size=(8, 8))
    write_images(tmp_path / "photos", images, labels)
    np.testing.assert_array_equal(bf.ingest(tmp_path / "photos", store).images.compute(), images)
    assert len(decode_calls) < 100 or os.cpu_count() == 1
