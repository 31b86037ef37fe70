"""Downloads from Hugging Face, into the cache that all its clients share."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def get_cache_directory() -> Path:
    """Return the directory that huggingface_hub documents. Importing it to ask would slow every command's start."""
    environment = os.environ
    home = environment.get("HF_HOME") or Path(environment.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache_directory = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache_directory)).expanduser()


def list_cached_files(repository: str, file_name: str) -> list[Path]:
    """Return the cached copies of a file, of any revision."""
    return sorted(get_cache_directory().glob(f"models--{repository.replace('/', '--')}/snapshots/*/{file_name}"))


def delete_cached_file(path: Path) -> None:
    """Delete a cached file, and the blob that it links to."""
    path.resolve().unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def get_file_url(repository: str, file_name: str, revision: str) -> str:
    return f"{_get_endpoint()}/{repository}/resolve/{revision}/{file_name}"


def download_file(repository: str, file_name: str, revision: str) -> Path:
    """Download a file into the cache, with the hub client's retries and settings, such as ``HF_TOKEN``."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The variable is read once, and the user may have imported it earlier.
    cache_directory = get_cache_directory()
    with _suppress_retry_warnings():
        return Path(
            hf_hub_download(
                repository, file_name, revision=revision, cache_dir=cache_directory, endpoint=_get_endpoint()
            )
        )


def get_status_code(error: Exception) -> int:
    """Return the HTTP status of a failed download, or 0 if it has none."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", 0)


def is_transient(error: Exception) -> bool:
    """Return whether a download failed with a server error, or its connection broke."""
    # By name, since the HTTP library differs between versions of the hub client.
    is_interrupted = any(base.__name__ in ("RemoteProtocolError", "ReadError") for base in type(error).__mro__)
    return is_interrupted or get_status_code(error) >= 500


def _get_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@contextmanager
def _suppress_retry_warnings() -> Iterator[None]:
    """Silence the hub client's warnings, which repeat the final error on stderr and may show a signed URL."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
