"""Decoding many images in parallel, in order and within the memory budget."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from bigface.dataset.row_metadata import hash_array
from bigface.errors import Parameter, StoreError
from bigface.execution.budget import MemoryBudget, format_size
from bigface.execution.executor import Executor
from bigface.ingestion.readers.file_tree import FileEntry, is_text_file
from bigface.linalg.blocks import Array
from bigface.photos.decoding import ImageDecodeError, ImageInput, Size, as_photo, require_file_size_limit
from bigface.photos.preprocessor import Preprocessor, ProcessingOptions
from bigface.photos.reader import Face

_HASH_TASK_SIZE = 128
_MAX_TASK_BYTES = 8 << 20
_WORKER_PROCESS_BYTES = 350_000_000
"""The budget that each worker process needs, including the memory to decode a camera's image."""
# Measured: a process with the networks loaded, and what scikit-learn, SciPy and Dask add to that in a job.
_BASE_PROCESS_BYTES = 230_000_000
_TRAINING_LIBRARY_BYTES = 130_000_000
_MAX_INFERENCE_THREADS = 3
"""Inference releases the GIL, so up to this many threads are as fast as processes."""
_MIN_DECODING_BYTES = 32 << 20
"""This much is always available for decoding, whatever the budget."""

Tag = TypeVar("Tag")
Result = TypeVar("Result")


@dataclass
class DecodeRequest:
    """The picklable description of one file that a worker is to read."""

    name: str
    size_bytes: int = 0
    etag: str = ""
    read: Callable[[], Any] | None = None
    """None if there is an ``error``."""
    error: str = ""
    is_explicit: bool = False
    """Whether the user named this file individually. Such a file is never ignored as a non-image."""
    has_content: bool = False
    """Whether ``read`` contains the file's bytes."""

    @classmethod
    def from_file(cls, file: FileEntry, is_explicit: bool = False) -> "DecodeRequest":
        try:
            return cls(file.name, *file.stat(), file.read, is_explicit=is_explicit)
        except OSError as error:
            return cls(file.name, error=_describe_read_error(error), is_explicit=is_explicit)

    def prepare_for_worker(self, file: FileEntry, budget: MemoryBudget) -> "DecodeRequest":
        """Reject a file that is too large, and read an archive member now, while the archive is positioned at it."""
        if self.error:
            return self
        try:
            require_file_size_limit(self.size_bytes)
            # The previous member of an archive is still in memory while the next is read.
            max_bytes = budget.available_bytes if file.is_picklable else budget.decoding_bytes
            if self.size_bytes > max_bytes:
                raise ImageDecodeError(
                    f"is too large ({format_size(self.size_bytes)}) for the memory budget: increase the budget"
                )
            return self if file.is_picklable else replace(self, read=partial(as_photo, file.read()), has_content=True)
        except ImageDecodeError as error:
            return DecodeRequest(self.name, error=str(error))


@dataclass(slots=True)
class DecodeResult:
    """The hash of a file, and the fields of its `ProcessedImage`."""

    file_hash: int
    pixels: Array | None = None
    size: Size | None = None
    faces: list[Face] = field(default_factory=list)
    is_color: bool = False


DecodeOutcome = DecodeResult | str | None
"""A result, an error message that follows the file's name, or None if the file is not an image."""


def decode_images(
    requests: Iterable[tuple[Tag, DecodeRequest | None]],
    preprocessor: Preprocessor,
    executor: Executor,
    describe_all_faces: bool = True,
    check_color: bool = False,
) -> Iterator[tuple[Tag, DecodeOutcome]]:
    """Yield the tag and the outcome of each of ``requests``, in order. A request of None has the outcome None.

    The tags stay in this process. ``describe_all_faces`` and ``check_color`` are those of `ProcessingOptions`.
    """
    budget = executor.budget
    inference_bytes = preprocessor.inference_bytes
    thread_count = int(max(1, min(budget.thread_count, budget.available_bytes // max(1, inference_bytes))))
    process_count = int(min(thread_count, budget.available_bytes // (_WORKER_PROCESS_BYTES + inference_bytes)))
    if executor.client or (preprocessor.computes_descriptors and process_count <= _MAX_INFERENCE_THREADS):
        process_count = 0
    options = ProcessingOptions(describe_all_faces, check_color)
    decoder = _BatchDecoder(preprocessor, options, budget, budget.decoding_bytes - thread_count * inference_bytes)
    executor = replace(executor, budget=replace(budget, thread_count=thread_count))
    requests = _fetch_weights_on_first_request(requests, preprocessor)
    return _map_requests(decoder.decode_batch, requests, executor, preprocessor.images_per_task, process_count)


def decode_single_image(request: DecodeRequest, preprocessor: Preprocessor, budget: MemoryBudget) -> DecodeOutcome:
    """Decode one image with the lowest latency: in this thread, with several threads for inference."""
    options = ProcessingOptions(thread_count=min(budget.thread_count, _MAX_INFERENCE_THREADS))
    (outcome,) = _BatchDecoder(preprocessor, options, budget, budget.decoding_bytes).decode_batch([request])
    return outcome


def hash_files(requests: Iterable[tuple[Tag, DecodeRequest]], executor: Executor) -> Iterator[tuple[Tag, int]]:
    """Yield the tag and the file hash of each of ``requests``, without decoding. An unreadable file has the hash 0."""
    return _map_requests(_hash_batch, requests, executor, _HASH_TASK_SIZE, process_count=0)


def pause_decoding() -> AbstractContextManager[None]:
    """Wait until no thread of this process decodes a large image, and let none start within the context."""
    return _decoding_semaphore.reserve_bytes(sys.maxsize, capacity_bytes=0)


def _fetch_weights_on_first_request(
    requests: Iterable[tuple[Tag, DecodeRequest | None]], preprocessor: Preprocessor
) -> Iterator[tuple[Tag, DecodeRequest | None]]:
    """Yield ``requests``. The weights are fetched before any worker needs them, and only if an image is decoded."""
    has_weights = False
    for tag, request in requests:
        if not has_weights and request and request.read:
            preprocessor.fetch_weights()
            has_weights = True
        yield tag, request


def _map_requests(
    process_batch: Callable[[list[Any]], list[Result]],
    requests: Iterable[tuple[Tag, Any]],
    executor: Executor,
    max_batch_size: int,
    process_count: int,
) -> Iterator[tuple[Tag, Result]]:
    """Apply ``process_batch`` to batches of ``requests`` in parallel, and yield each result with its tag, in order."""
    tags: deque[Tag] = deque()

    def iter_batches() -> Iterator[list[DecodeRequest | None]]:
        batch = []
        batch_bytes = 0
        for request_index, (tag, request) in enumerate(requests):
            tags.append(tag)
            batch.append(request)
            batch_bytes += request.size_bytes if request else 0
            # The first batches are small, so that even a few images are distributed over the threads.
            batch_size = min(max_batch_size, request_index // max(2, executor.budget.thread_count))
            if len(batch) >= batch_size or batch_bytes > _MAX_TASK_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
        yield batch

    def count_local_bytes(batch: list[DecodeRequest | None]) -> int:
        """Return the bytes of ``batch`` that this machine holds. A cluster's workers read most files themselves."""
        return sum(request.size_bytes for request in batch if request and (request.has_content or not executor.client))

    for results in executor.map_partitions(
        process_batch, iter_batches(), get_partition_bytes=count_local_bytes, process_count=process_count
    ):
        yield from ((tags.popleft(), result) for result in results)


def _hash_batch(requests: list[DecodeRequest]) -> list[int]:
    return list(map(_hash_file, requests))


def _hash_file(request: DecodeRequest) -> int:
    try:
        return _hash_image(as_photo(request.read())) if request.read else 0
    except (OSError, ImageDecodeError):
        return 0  # Decoding will report the error.


def _hash_image(image: ImageInput) -> int:
    """Return the 64-bit hash of encoded bytes or of an array. It is 0 for a PIL image and for an array of objects."""
    if isinstance(image, np.ndarray):
        return 0 if image.dtype.hasobject else hash_array(image)
    return xxh3_64_intdigest(image) if isinstance(image, bytes) else 0


@dataclass(frozen=True)
class _BatchDecoder:
    """The task that a worker runs: it reads files, and passes them to the preprocessor."""

    preprocessor: Preprocessor
    options: ProcessingOptions
    budget: MemoryBudget
    capacity_bytes: float
    """The total memory for the images that one process decodes concurrently."""

    def decode_batch(self, requests: list[DecodeRequest | None]) -> list[DecodeOutcome]:
        outcomes: list[DecodeOutcome] = [None] * len(requests)
        # For each image: the index of its request, its hash, and whether it is ignored if it cannot be decoded.
        image_records: list[tuple[int, int, bool]] = []

        def iter_images() -> Iterator[ImageInput]:
            for request_index, request in enumerate(requests):
                if request is None:
                    continue
                image = _read_image(request)
                if isinstance(image, str):
                    outcomes[request_index] = image
                    continue
                is_ignorable = not request.is_explicit and is_text_file(request.name, image)
                image_records.append((request_index, _hash_image(image), is_ignorable))
                yield image
                del image  # Only one file is in memory at a time.

        options = self.options._replace(reserve_memory=self._reserve_memory)
        batch = self.preprocessor.process_images(iter_images(), options)
        for image_index, (request_index, file_hash, is_ignorable) in enumerate(image_records):
            if processed := batch.processed_images.get(image_index):
                result = DecodeResult(file_hash, processed.pixels, processed.size, processed.faces, processed.is_color)
                outcomes[request_index] = result
            elif not is_ignorable:
                outcomes[request_index] = batch.errors[image_index]
        return outcomes

    @contextmanager
    def _reserve_memory(self, image: ImageInput) -> Iterator[int]:
        """Wait until there is memory to decode ``image``, and yield the ``min_reduction`` for decoding it.

        A file that cannot be decoded within the budget, even alone, is rejected. Pixels in memory never are.
        """
        budget = self.budget
        file_bytes = len(image) if isinstance(image, bytes) else 0
        process_bytes = _BASE_PROCESS_BYTES + (_TRAINING_LIBRARY_BYTES if "sklearn" in sys.modules else 0)
        used_bytes = process_bytes + budget.reserved_bytes + file_bytes
        max_bytes = max(budget.total_bytes - used_bytes, _MIN_DECODING_BYTES)
        plan = self.preprocessor.plan_decoding(image, max_bytes)
        if file_bytes and plan.peak_bytes > max_bytes:
            required_bytes = used_bytes + plan.peak_bytes
            raise ImageDecodeError(
                f"needs about {format_size(1.01 * required_bytes)} to decode, and the memory budget is "
                f"{format_size(budget.total_bytes)}: scale it down, or increase ",
                Parameter("memory"),
            )
        with _decoding_semaphore.reserve_bytes(plan.peak_bytes, self.capacity_bytes):
            yield plan.min_reduction


def _read_image(request: DecodeRequest) -> ImageInput | str:
    """Return the contents of the requested file, or an error message."""
    if not request.read:
        return request.error
    try:
        return as_photo(request.read())
    except FileNotFoundError:
        # The file existed when it was listed. Skipping it could silently lose all the files of one worker.
        raise StoreError(
            f"{request.name} was deleted after it was listed, or a worker cannot see it. Workers need the same paths."
        ) from None
    except (OSError, ImageDecodeError) as error:
        return _describe_read_error(error)


def _describe_read_error(error: Exception) -> str:
    """Return a message that follows the file's name. A `StoreError` is raised again: it is not the file's fault."""
    if isinstance(error, StoreError):
        raise error
    if isinstance(error, FileNotFoundError):
        return "does not exist, or is not a file"
    return f"cannot be read ({error.strerror or error})" if isinstance(error, OSError) else str(error)


class _ByteSemaphore:
    """Limits the total size of concurrent reservations. One that exceeds the capacity is admitted alone."""

    def __init__(self) -> None:
        self._reserved_bytes = 0
        self._condition = threading.Condition()

    @contextmanager
    def reserve_bytes(self, size_bytes: int, capacity_bytes: float) -> Iterator[None]:
        """Block until ``size_bytes`` fit in ``capacity_bytes``, and hold them within the context."""
        limit_bytes = max(capacity_bytes, _MIN_DECODING_BYTES)
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + size_bytes <= limit_bytes
            )
            self._reserved_bytes += size_bytes
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= size_bytes
                self._condition.notify_all()


_decoding_semaphore = _ByteSemaphore()
