"""Downloading and locating the networks' weights, with a mock hub on the loopback interface."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hub import serve_files

from bigface.photos import weights
from bigface.photos.weights import SFACE, YUNET, ModelArtifact, WeightsError

DATA = bytes(range(256)) * 400
ARTIFACT = ModelArtifact("maker/model", "model.onnx", hashlib.sha256(DATA).hexdigest(), "a" * 40)
GET_PATH_SCRIPT = f"""
import sys
from bigface.photos.weights import ModelArtifact
print({ARTIFACT!r}.resolve_path(), "huggingface_hub" in sys.modules)
"""


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    return tmp_path / "hf-home"


@pytest.fixture
def hub(hub_cache, monkeypatch):
    monkeypatch.delenv("BIGFACE_MODELS", raising=False)
    monkeypatch.setattr(weights, "_RETRY_SECONDS", 0)
    with serve_files({ARTIFACT.name: DATA}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def get_path_in_subprocess(**variables):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | variables
    return subprocess.run([sys.executable, "-c", GET_PATH_SCRIPT], env=environment, capture_output=True, text=True)


def test_file_is_downloaded_again_only_if_corrupt(hub, hub_cache):
    assert ARTIFACT.resolve_path().read_bytes() == ARTIFACT.resolve_path().read_bytes() == DATA
    assert hub.requests == [f"/maker/model/resolve/{ARTIFACT.revision}/model.onnx"]
    assert ARTIFACT.resolve_path().is_relative_to(hub_cache)
    ARTIFACT.resolve_path().write_bytes(DATA[:-1])
    assert ARTIFACT.resolve_path().read_bytes() == DATA


def test_concurrent_downloads_leave_one_complete_file(hub, hub_cache):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: ARTIFACT.resolve_path().read_bytes(), range(8))) == {DATA}
    assert [path.read_bytes() for path in hub_cache.glob("hub/*/blobs/*")] == [DATA]


@pytest.mark.parametrize(
    ("files", "faults", "cause"),
    [
        ({ARTIFACT.name: DATA[::-1]}, [], "wrong SHA-256"),
        ({ARTIFACT.name: DATA + b"more"}, [], "wrong SHA-256"),
        ({ARTIFACT.name: DATA}, [503] * 20, "503"),
        ({}, [], "404"),
    ],
)
def test_failed_download_caches_nothing_and_names_the_remedies(hub, hub_cache, files, faults, cause):
    hub.files = files
    hub.faults = faults
    with pytest.raises(WeightsError, match=f"^[^\n]*{cause}[^\n]*BIGFACE_MODELS[^\n]*--faces cropped[^\n]*$"):
        ARTIFACT.resolve_path()
    assert not [path for path in hub_cache.glob("hub/*/blobs/*") if path.stat().st_size]
    assert not list(hub_cache.rglob(ARTIFACT.name))


@pytest.mark.parametrize("fault", [503, "truncate"])
def test_transient_failure_is_retried(hub, fault):
    hub.faults = [fault]
    assert ARTIFACT.resolve_path().read_bytes() == DATA
    assert len(hub.requests) == 2


def test_download_falls_back_to_the_main_branch(hub):
    hub.has_only_main = True
    assert ARTIFACT.resolve_path().read_bytes() == ARTIFACT.resolve_path().read_bytes() == DATA
    assert hub.requests == ["/maker/model/resolve/main/model.onnx"]


def test_download_honors_offline_mode_and_token_without_telemetry(hub):
    assert "WeightsError" in get_path_in_subprocess(HF_HUB_OFFLINE="1").stderr
    assert not hub.request_headers

    path, was_imported = get_path_in_subprocess(HF_TOKEN="test-token").stdout.split()
    assert was_imported == "True"
    assert {headers["Authorization"] for headers in hub.request_headers} == {"Bearer test-token"}
    assert len(hub.request_headers) == 2  # The file's HEAD and GET. Telemetry would add a request.

    assert get_path_in_subprocess(HF_HUB_OFFLINE="1").stdout.split() == [path, "False"]


def test_cache_of_earlier_releases_is_used(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    (tmp_path / "bigface").mkdir()
    (tmp_path / "bigface" / ARTIFACT.name).write_bytes(DATA)
    assert (ARTIFACT.resolve_path(), hub.request_headers) == (tmp_path / "bigface" / ARTIFACT.name, [])


def test_models_directory_is_verified_and_never_written(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("BIGFACE_MODELS", str(tmp_path))
    with pytest.raises(WeightsError, match=r"model\.onnx is missing"):
        ARTIFACT.resolve_path()
    (tmp_path / ARTIFACT.name).write_bytes(b"version https://git-lfs")
    with pytest.raises(WeightsError, match="not the published file"):
        ARTIFACT.resolve_path()
    (tmp_path / ARTIFACT.name).write_bytes(DATA)
    assert (ARTIFACT.resolve_path(), hub.requests) == (tmp_path / ARTIFACT.name, [])


def test_module_command_downloads_both_networks(networks, hub, tmp_path):
    hub.files = {artifact.name: (networks / artifact.name).read_bytes() for artifact in (YUNET, SFACE)}
    subprocess.run([sys.executable, "-m", "bigface.photos", tmp_path / "new"], check=True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()} == hub.files
