"""Locating the networks' weights: in the directory BIGFACE_MODELS, or else in Hugging Face's download cache."""

import hashlib
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bigface.errors import BigfaceError, Parameter
from bigface.photos import hub

_MAX_ATTEMPTS = 3
_RETRY_SECONDS = 1


class WeightsError(BigfaceError, OSError):
    """A network's file is unavailable, or has the wrong SHA-256."""


@dataclass(frozen=True)
class ModelArtifact:
    """A file on Hugging Face, pinned by its commit and its SHA-256."""

    repository: str
    name: str
    sha256: str
    revision: str = "main"

    def resolve_path(self) -> Path:
        """Return the path of the verified file. Unless BIGFACE_MODELS is set, download it if it is not cached."""
        if directory := _get_models_directory():
            path = directory / self.name
            if not _has_sha256(path, self.sha256):
                problem = "is not the published file" if path.exists() else "is missing"
                raise WeightsError(
                    f"{path} {problem}: copy it from {self._url}, or unset BIGFACE_MODELS to have it downloaded."
                )
            return path
        return self._find_cached_file() or self._download_to_cache()

    def download_to(self, directory: Path) -> Path:
        """Copy the verified file into ``directory`` unless it is already there, and return its path."""
        path = directory / self.name
        if _has_sha256(path, self.sha256):
            return path
        cached_path = self._find_cached_file() or self._download_to_cache()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # The rename is atomic, and concurrent processes write the same bytes.
            with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
                shutil.copyfile(cached_path, Path(staging_directory, self.name)).replace(path)
        except OSError as error:
            raise WeightsError(f"Cannot write {path} ({error.strerror}): choose a writable directory.") from None
        return path

    @property
    def _url(self) -> str:
        return hub.get_file_url(self.repository, self.name, self.revision)

    def _find_cached_file(self) -> Path | None:
        from platformdirs import user_cache_path

        # Releases before 0.3 downloaded into bigface's own cache.
        paths = [user_cache_path("bigface") / self.name, *hub.list_cached_files(self.repository, self.name)]
        return next((path for path in paths if _has_sha256(path, self.sha256)), None)

    def _download_to_cache(self) -> Path:
        try:
            return self._download_verified(self.revision)
        except Exception as error:  # The hub client also raises the errors of whichever HTTP library it uses.
            reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
            if status_code := hub.get_status_code(error):
                reason = f"HTTP status {status_code}"
            raise WeightsError(
                f"Cannot download {self._url} ({reason}): try again with a network and without HF_HUB_OFFLINE, or set "
                f"BIGFACE_MODELS to a directory that contains {YUNET.name} and {SFACE.name}, or use ",
                Parameter("faces", "cropped"),
                " for images that are already cropped.",
            ) from None

    def _download_verified(self, revision: str, attempt: int = 1) -> Path:
        """Download ``revision``, retrying after a transient failure or a wrong SHA-256.

        The hub client itself retries only failed connections.
        """
        try:
            path = hub.download_file(self.repository, self.name, revision)
        except Exception as error:
            if hub.get_status_code(error) == 404 and revision != "main":
                # A mirror may serve only the main branch. The SHA-256 pins the contents there too.
                return self._download_verified("main")
            if not hub.is_transient(error) or attempt == _MAX_ATTEMPTS:
                raise
        else:
            if _has_sha256(path, self.sha256):
                return path
            hub.delete_cached_file(path)
            if attempt == _MAX_ATTEMPTS:
                raise OSError("the file has the wrong SHA-256")
        time.sleep(_RETRY_SECONDS * attempt)
        return self._download_verified(revision, attempt + 1)


YUNET = ModelArtifact(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar.onnx",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
)
SFACE = ModelArtifact(
    "opencv/face_recognition_sface",
    "face_recognition_sface_2021dec_int8bq.onnx",
    "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
    "3d7082438a6e4551e840c9b2bb60b71e8da4b524",
)


def locate_custom_network(stored_path: str, sha256: str) -> Path:
    """Return the file with ``sha256``: at ``stored_path``, or under the same file name in BIGFACE_MODELS."""
    paths = [Path(stored_path)]
    if directory := _get_models_directory():
        paths.append(directory / paths[0].name)
    for path in paths:
        if _has_sha256(path, sha256):
            return path
    problem = "has changed" if paths[0].exists() else "is missing"
    raise WeightsError(
        f"{stored_path} {problem}, and the descriptors of another network are not comparable: put the original "
        "there or in the directory BIGFACE_MODELS, or ingest the images again with ",
        Parameter("overwrite", True),
        ".",
    )


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file. It is cached until the file's inode, size or ctime changes."""
    file_stat = path.stat()
    return _hash_file(path, file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns)


@cache
def _hash_file(path: Path, *_cache_key: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_sha256(path: Path, sha256: str) -> bool:
    try:
        return path.is_file() and compute_sha256(path) == sha256
    except PermissionError:
        raise WeightsError(f"{path} cannot be read: give this user read permission.") from None


def _get_models_directory() -> Path | None:
    directory = os.environ.get("BIGFACE_MODELS")
    return Path(directory).expanduser() if directory else None
