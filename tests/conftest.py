import os
import shutil
import tempfile
import uuid
from collections import Counter
from pathlib import Path

import pytest
from helpers import CommandResult
from hypothesis import HealthCheck, settings
from s3_server import BUCKET, run_seaweedfs

import bigface as bf
from bigface.cli import main
from bigface.storage.local import LocalLocation

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# No test may reach a real AWS account.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
# No test may reach Hugging Face: without BIGFACE_MODELS, a test that needs a face network fails, with no download.
os.environ["HF_ENDPOINT"] = "file:///no-hub"
for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
    os.environ.pop(name, None)
os.environ["HF_HOME"] = str(Path(tempfile.gettempdir(), f"no-hub-cache-{uuid.uuid4().hex}"))


@pytest.fixture(scope="session")
def data():
    """The directory of real face data sets."""
    directory = os.environ.get("BIGFACE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("BIGFACE_DATA does not name the directory of real face data")
    return Path(directory)


@pytest.fixture(scope="session")
def networks():
    """The directory of the built-in networks."""
    directory = os.environ.get("BIGFACE_MODELS")
    if not directory or not Path(directory).is_dir():
        pytest.skip("BIGFACE_MODELS does not name the directory of the face networks")
    return Path(directory)


@pytest.fixture(scope="session")
def lfw(data, networks, tmp_path_factory):
    """Uncropped LFW images, one directory per identity: 158 identities with ten images, and 1,000 with one."""
    directory = tmp_path_factory.mktemp("lfw")
    shutil.unpack_archive(data / "lfw-small.zip", directory)
    return next(directory.rglob("*.jpg")).parents[1]


@pytest.fixture(scope="session")
def orl(data, tmp_path_factory):
    """The ORL data set, as a face set."""
    return bf.ingest(data / "orl", tmp_path_factory.mktemp("orl"))


@pytest.fixture(scope="session")
def pie(data, tmp_path_factory):
    """The PIE data set, as a face set."""
    return bf.ingest(data / "pie.zip", tmp_path_factory.mktemp("pie"))


@pytest.fixture(scope="session")
def synthetic_dataset():
    """Synthetic ``images, labels``: 20 identities with 10 images each, grouped by identity."""
    return bf.synthetic_faces(20, 10, size=(24, 28))


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """The environment variables for a local S3 server, which runs for the whole session."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on the PATH")
    with run_seaweedfs(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def s3(s3_environment, monkeypatch):
    """The URL of an empty prefix on the local S3 server."""
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def client():
    """A real cluster of two worker processes, active for the whole module."""
    from distributed import default_client

    from bigface.jobs.cluster_connection import connect_cluster
    from bigface.jobs.sections import ClusterSection

    with connect_cluster(ClusterSection(workers=2)):
        yield default_client()


@pytest.fixture
def cli(capsys):
    """A function that runs a bigface command in this process, and returns its `CommandResult`."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        return CommandResult(exit_code, *capsys.readouterr())

    return run_command


@pytest.fixture
def chunk_read_counts(monkeypatch):
    """The number of disk reads of each chunk of an ``images`` array, by path."""
    read_counts = Counter()
    original_read = LocalLocation.read

    def read_and_count(self, key):
        if self.root.endswith("/images") and key.startswith("c/"):
            read_counts[f"{self.root}/{key}"] += 1
        return original_read(self, key)

    monkeypatch.setattr(LocalLocation, "read", read_and_count)
    return read_counts


@pytest.fixture
def small_files(monkeypatch):
    """Reduce the chunk and segment sizes, so that small data has many of each."""
    monkeypatch.setattr("bigface.storage.segments.READ_BYTES", 4000)
    monkeypatch.setattr("bigface.dataset.batches.SEGMENT_BYTES", 12000)
