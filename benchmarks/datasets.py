"""Synthetic data for the benchmarks. It is generated once, in the directory that BIGFACE_SCRATCH names."""

import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

SCRATCH_DIRECTORY = Path(os.environ.get("BIGFACE_SCRATCH", Path(tempfile.gettempdir(), "bigface-benchmarks")))


def evict_page_cache(directory):
    """Drop the files under ``directory`` from the page cache."""
    os.sync()
    for path in Path(directory).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class SyntheticDataset:
    """Rows that sum a weak pattern per identity, noise, and strong shared variation with a power-law spectrum.

    The labels are shuffled, which is more expensive to process than rows grouped by identity.
    """

    row_count: int
    sample_shape: tuple[int, ...]
    identity_count: int
    dtype: str = "uint8"

    def __str__(self):
        return f"{self.row_count:,} x {self.feature_count:,} {self.dtype}, {self.identity_count:,} people"

    @property
    def feature_count(self):
        return int(np.prod(self.sample_shape))

    @property
    def directory(self):
        name_parts = (self.row_count, *self.sample_shape, self.identity_count, self.dtype)
        return SCRATCH_DIRECTORY / "-".join(map(str, name_parts))

    @property
    def store_path(self):
        return self.directory / "faces"

    @cached_property
    def labels(self):
        return np.random.default_rng(0).permutation(self.row_count) % self.identity_count

    @cached_property
    def _patterns(self):
        """The identity patterns, of shape (identity_count, feature_count), and 2,048 rows of shared variation."""
        rng = np.random.default_rng(1)
        rank = min(512, self.feature_count // 2)
        weights = rng.standard_normal((2048, rank), np.float32) / np.arange(1, rank + 1, dtype=np.float32) ** 0.7
        variation = weights @ rng.standard_normal((rank, self.feature_count), np.float32)
        variation = np.clip(100 + 25 * variation / variation.std(), 0, 200).astype(np.uint8)
        amplitude = int(np.clip(200 / np.sqrt(self.feature_count), 2, 16))
        identity_patterns = rng.integers(0, amplitude, (self.identity_count, self.feature_count), np.uint8)
        return identity_patterns, variation

    def generate_rows(self, labels, seed):
        """Return one random row for each of ``labels``, of shape (len(labels), feature_count)."""
        rng = np.random.default_rng([2, seed])
        identity_patterns, variation = self._patterns
        word_count = -(-len(labels) * self.feature_count // 8)
        noise = rng.integers(0, 2**64, word_count, np.uint64).view(np.uint8)
        block = variation[rng.integers(0, len(variation), len(labels))]
        block += identity_patterns[labels]
        block += noise[: block.size].reshape(block.shape) >> 3
        return block if self.dtype == "uint8" else (block.astype(self.dtype) - 120) / 25

    def to_dask_array(self):
        """Return all samples as a Dask array of shape (row_count, *sample_shape)."""
        import dask.array as da

        def generate_block(labels, block_id):
            return self.generate_rows(labels, block_id[0]).reshape(-1, *self.sample_shape)

        labels = da.from_array(self.labels, chunks=max(1, (16 << 20) // self.feature_count))
        sample_axes = list(range(1, 1 + len(self.sample_shape)))
        meta = np.empty((0,) * (1 + len(sample_axes)), self.dtype)
        chunks = (labels.chunks[0], *self.sample_shape)
        return labels.map_blocks(generate_block, new_axis=sample_axes, chunks=chunks, meta=meta)

    def write_face_set(self):
        """Write the samples as a face set at `store_path`, unless it exists."""
        import bigface as bf

        if not (self.store_path / "manifests").exists():
            bf.FaceSet.from_arrays(self.to_dask_array(), self.labels, self.store_path, memory="2GB")

    def write_all_formats(self):
        """Write the face set and, for the peers, the same rows as one uncompressed zarr array, unless they exist."""
        import zarr

        self.write_face_set()
        if not (self.directory / "labels.npy").exists():
            matrix = self.to_dask_array().reshape(self.row_count, -1)
            zarr_array = zarr.create_array(
                self.directory / "plain",
                shape=matrix.shape,
                chunks=matrix.chunksize,
                dtype=self.dtype,
                compressors=None,
                overwrite=True,
            )
            matrix.store(zarr_array, lock=False)
            np.save(self.directory / "labels.npy", self.labels)

    def open_face_set(self):
        import bigface as bf

        return bf.FaceSet.open(self.store_path)

    def open_zarr_array(self):
        """Return the uncompressed zarr array, of shape (row_count, feature_count), and the labels."""
        import zarr

        return zarr.open(self.directory / "plain", mode="r"), np.load(self.directory / "labels.npy")

    def compute_accuracy(self, transform):
        """Return the nearest-centroid accuracy after ``transform``, on new rows of up to 100 identities."""
        from sklearn.metrics import pairwise_distances_argmin

        identity_count = min(self.identity_count, 100)
        labels = np.arange(10 * identity_count) // 10
        gallery = np.asarray(transform(self.generate_rows(labels, 10**6)))
        probes = np.asarray(transform(self.generate_rows(labels, 10**6 + 1)))
        centroids = gallery.reshape(identity_count, 10, -1).mean(axis=1)
        return float(np.mean(pairwise_distances_argmin(probes, centroids) == labels))


def write_face_sets(*datasets):
    for dataset in datasets:
        dataset.write_face_set()


def generate_zipf_counts(row_count, feature_count=40_000, class_count=20, draws_per_row=140):
    """Return sparse histograms, like those of words or visual words, and their labels.

    A tenth of the draws of each row are specific to its class.
    """
    from scipy import sparse

    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    bins = (feature_count ** rng.random((row_count, draws_per_row), np.float32)).astype(np.int32) - 1
    bins[:, : draws_per_row // 10] += 997 * labels[:, None].astype(np.int32)
    row_starts = np.arange(0, bins.size + 1, draws_per_row, dtype=np.int32)
    X = sparse.csr_array((np.ones(bins.size), bins.ravel() % feature_count, row_starts), (row_count, feature_count))
    X.sum_duplicates()
    return X, labels


def generate_uniform_sparse():
    """Return a uniformly random sparse matrix and labels. It is so well conditioned that no preconditioner helps."""
    from scipy import sparse

    X = sparse.random_array((10_000, 40_000), density=1 / 400, rng=0, format="csr")
    return X, np.arange(10_000) % 20


def get_jpeg_directory(image_count):
    return SCRATCH_DIRECTORY / f"jpegs-{image_count}"


def write_jpegs(image_count):
    """Write 250 x 250 color JPEGs, in one directory per identity. They are hard links to 500 distinct images."""
    from PIL import Image

    import bigface as bf

    pool_directory = SCRATCH_DIRECTORY / "jpeg-pool"
    if not pool_directory.exists():
        pool_directory.mkdir(parents=True)
        images, _ = bf.synthetic_faces(50, 10, size=(250, 250))
        for index, image in enumerate(images):
            color_image = (image[..., None] * [1, 0.8, 0.7]).astype(np.uint8)
            Image.fromarray(color_image).save(pool_directory / f"{index}.jpg", quality=85)
    directory = get_jpeg_directory(image_count)
    if not directory.exists():
        for index in range(image_count):
            identity_directory = directory / f"person-{index // 100}"
            identity_directory.mkdir(parents=True, exist_ok=True)
            (identity_directory / f"{index}.jpg").hardlink_to(pool_directory / f"{index % 500}.jpg")
