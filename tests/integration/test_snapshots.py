"""Snapshots of what programs depend on: stored keys, JSON output, help pages and job keys.

A failure means that a format or an interface has changed. If that is intended, run this file with
``BIGFACE_UPDATE_SNAPSHOTS=1`` and review the diff of ``tests/snapshots``.
"""

import io
import json
import os
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
from PIL import Image

import bigface as bf
from bigface.cli import app, main
from bigface.jobs.config import JobFileError, read_job

SNAPSHOT_DIRECTORY = Path(__file__).parents[1] / "snapshots"
COMMANDS = sorted(command.callback.__name__ for command in app.registered_commands)
JOB_FILE = 'source = "photos"\nstore = "job.zarr"\nmodels = "models"\n[recognizer]\nfeatures = "pixels"\n'
# Label keys, chunk keys and numbers are data, and not part of a format's structure.
DATA_KEY = re.compile(r"[0-9]+(-~?[0-9a-f]{16,})?|c(/[0-9]+)+")

# Each runs with --json, in this order, in one directory.
SCENARIO = (
    "ingest photos faces.zarr",
    "train faces.zarr model --features pixels --dry-run",
    "train faces.zarr model --features pixels",
    "train faces.zarr srda-model --features pixels --method srda",
    "train faces.zarr kernel-model --features pixels --method kda --match centre",
    "identify model photos/synthetic-000/0.png",
    "verify model photos/synthetic-000/0.png photos/synthetic-000/1.png",
    "enroll model newcomer --person newcomer",
    "transform model faces.zarr embeddings.zarr",
    "evaluate faces.zarr --features pixels --repeats 2 --strangers 0.3",
    "evaluate faces.zarr --features pixels --pairs pairs.txt",
    "compare faces.zarr --features pixels --methods srda,eigenfaces --repeats 2",
    "audit faces.zarr",
    "rename faces.zarr synthetic-001 renamed",
    "rename model synthetic-001 renamed",
    "remove faces.zarr synthetic-002",
    "remove model synthetic-002",
    "info faces.zarr",
    "info model",
    "check faces.zarr",
    "compact model",
    "run job.toml --dry-run",
    "run job.toml",
    "run job.toml --force",
    "rollback models",
    "info models",
    "erase job.toml synthetic-003",
    "compact job.zarr",
    "demo",
)


def assert_matches_snapshot(name, text):
    path = SNAPSHOT_DIRECTORY / name
    if os.environ.get("BIGFACE_UPDATE_SNAPSHOTS"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()


def iter_key_paths(value, prefix=""):
    """Yield the dotted path of every key in a JSON value. The items of a list share the path ``[]``."""
    if isinstance(value, dict):
        for key, child in value.items():
            path = f"{prefix}.{'*' if DATA_KEY.fullmatch(key) else key}"
            yield path
            yield from iter_key_paths(child, path)
    elif isinstance(value, list):
        for child in value:
            yield from iter_key_paths(child, f"{prefix}[]")


def format_sections(lines_by_title):
    return "\n".join(
        f"# {title}\n" + "".join(f"{line}\n" for line in sorted(set(lines))) for title, lines in lines_by_title.items()
    )


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main(list(arguments)) == 0, arguments
    return output.getvalue()


def write_inputs():
    """Write synthetic images, with one mislabeled copy so that the audit has findings."""
    images, labels = bf.synthetic_faces(13, 6, size=(24, 24))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        directory = Path("newcomer") if label == labels[-1] else Path("photos", label)
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index % 6}.png")
    Image.fromarray(images[30]).save("photos/synthetic-011/6.png")
    pair_lines = ["2 1"]
    for first, second in (("synthetic-000", "synthetic-001"), ("synthetic-002", "synthetic-003")):
        pair_lines += [f"{first} 1 2", f"{first} 1 {second} 2"]
    Path("pairs.txt").write_text("\n".join(pair_lines))
    Path("job.toml").write_text(JOB_FILE)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Run every command. Returns the directory, and each command's JSON lines."""
    directory = tmp_path_factory.mktemp("scenario")
    with chdir(directory):
        write_inputs()
        outputs = {command: run_command(*command.split(), "--json") for command in SCENARIO}
    return directory, {command: list(map(json.loads, text.splitlines())) for command, text in outputs.items()}


def iter_store_keys(store):
    """Yield the keys of a store's head file and latest manifest, and the attributes and arrays of its segments."""
    manifest = json.loads(max((store / "manifests").glob("*.json")).read_text())
    yield from iter_key_paths(json.loads((store / "bigface.json").read_text()), "head")
    yield from iter_key_paths(manifest, "manifest")
    for segment in manifest["segments"]:
        directory = store / "segments" / segment["id"]
        attributes = json.loads((directory / "zarr.json").read_text())["attributes"]
        yield from (f"attribute {name}" for name in attributes)
        for path in directory.glob("*/zarr.json"):
            metadata = json.loads(path.read_text())
            yield f"array {path.parent.name}: {len(metadata['shape'])}-d {metadata['data_type']}"


def test_scenario_covers_every_command():
    assert sorted({command.split()[0] for command in SCENARIO}) == COMMANDS


def test_json_output_keys_match_snapshot(scenario):
    _, outputs = scenario
    keys = {command: [path for line in lines for path in iter_key_paths(line)] for command, lines in outputs.items()}
    assert_matches_snapshot("json-output.txt", format_sections(keys))


def test_stored_keys_match_snapshot(scenario):
    directory, _ = scenario
    stores = {
        name: directory / name for name in ("faces.zarr", "job.zarr", "model", "srda-model", "kernel-model", "models")
    }
    version = max((directory / "models/versions").iterdir())
    stores |= {"models/versions/N": version, "models/versions/N/trained": version / "trained"}
    assert_matches_snapshot(
        "manifests.txt", format_sections({name: iter_store_keys(path) for name, path in stores.items()})
    )


@pytest.mark.parametrize("command", ["bigface", *COMMANDS])
def test_help_page_matches_snapshot(command):
    page = run_command(*([] if command == "bigface" else [command]), "--help")
    # Line breaks depend on the terminal's width, and may fall after a hyphen.
    words = re.sub(r"(?<=\w-)\n +", "", page).split()
    assert_matches_snapshot(f"help/{command}.txt", " ".join(words).replace(" --", "\n--") + "\n")


def test_job_keys_match_snapshot(tmp_path):
    keys = {}
    for table in ("", "[ingest]", "[recognizer]", "[gate]", "[cluster]"):
        (tmp_path / "job.toml").write_text(f'store = "faces"\nmodels = "models"\n{table}\nzzzzzz = 1\n')
        with pytest.raises(JobFileError) as raised:
            read_job(tmp_path / "job.toml")
        # The error for an unknown key ends with the list of valid keys.
        keys[table or "top level"] = re.search(r"(\w+, )+\w+(?=\.$)", str(raised.value))[0].split(", ")
    assert_matches_snapshot("job-keys.txt", format_sections(keys))
