"""`ModelCheckpoint`: a model as one version of a store. See docs/formats.md.

A model is stored as JSON and plain arrays, so that loading one never runs code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128

from bigface.errors import InputError
from bigface.estimators.serialization import ArrayBundle, SerializedEstimator
from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array
from bigface.recognition.gallery import Gallery
from bigface.recognition.lineage import Lineage
from bigface.recognition.model import Model
from bigface.recognition.options import ThresholdConfig
from bigface.recognition.persistence import format1
from bigface.recognition.persistence.gallery_segments import open_stored_shard, write_shards
from bigface.recognition.persistence.model_serialization import ModelArrays, deserialize_model, serialize_model
from bigface.storage.segments import Segment
from bigface.storage.store import Manifest, Transaction, VersionedStore


@dataclass(frozen=True)
class ModelCheckpoint:
    """Either a recognizer's model with its constructor arguments, or an estimator."""

    model: Model | None = None
    settings: dict[str, Any] | None = None
    estimator: SerializedEstimator | None = None

    def require_model(self) -> Model:
        """Return the recognizer's model. Raise `InputError` if the checkpoint holds an estimator."""
        if self.model is None:
            raise InputError("This model is a projection without a gallery. Train a Recognizer, or use bigface train.")
        return self.model

    @property
    def threshold_config(self) -> ThresholdConfig:
        assert self.settings
        return ThresholdConfig(self.settings["false_accept"], self.settings.get("threshold"))

    @classmethod
    def read(cls, store: VersionedStore, manifest: Manifest) -> "ModelCheckpoint":
        """Read the version ``manifest``, of any format. The gallery's rows stay in the store."""
        segments = store.open_segments(manifest.segments)
        entry = manifest.body["recognizer"]
        if entry is None:
            return cls(estimator=SerializedEstimator(manifest.body["method"], ArrayBundle(_read_arrays(segments[:1]))))
        # The model's segments come first, and each of the others is a gallery shard.
        model_segment_count = 1 if manifest.format == 1 else len(ModelArrays._fields)
        arrays = _read_arrays(segments[:model_segment_count])
        shard_arrays = [dict(segment.arrays) for segment in segments[model_segment_count:]]
        if manifest.format == 1:
            entry = format1.upgrade_format_1(manifest, arrays, shard_arrays)
        shard_keys = entry["keys"][-len(shard_arrays) :]
        gallery = Gallery(tuple(map(open_stored_shard, shard_arrays, shard_keys)), entry["people"])
        return cls(deserialize_model(entry, arrays, gallery), entry["settings"])

    def write(self, transaction: Transaction, executor: Executor, reuse: bool = True) -> Manifest:
        """Commit the checkpoint as the next version, and delete the segments that it replaces.

        With ``reuse``, a segment of the base version that has the same content key is not written again.
        """
        if self.model is None:
            assert self.estimator
            estimator_refs = [transaction.write_segment(self.estimator.bundle.arrays)]
            estimator_body = {"method": self.estimator.entry, "recognizer": None}
            return transaction.commit(lambda _: (estimator_refs, estimator_body), vacuum=True)

        assert self.settings is not None
        entry, model_arrays = serialize_model(self.model, self.settings)
        base = transaction.base
        refs_by_key = dict(zip(_get_segment_keys(base), base.segments, strict=False)) if reuse else {}
        model_keys = []
        for segment_index, arrays in enumerate(model_arrays):
            key = _hash_arrays(arrays, salt=f"{segment_index} {entry['training']}")
            model_keys.append(key)
            if key not in refs_by_key:
                refs_by_key[key] = transaction.write_segment(arrays)

        shards = self.model.matcher.gallery.shards
        new_shards = [shard for shard in shards if shard.key not in refs_by_key]
        new_refs = write_shards(transaction, new_shards, executor, sentinel_segment=refs_by_key[model_keys[0]])
        refs_by_key |= zip((shard.key for shard in new_shards), new_refs, strict=True)
        entry["keys"] = [*model_keys, *(shard.key for shard in shards)]
        refs = [refs_by_key[key] for key in entry["keys"]]
        return transaction.commit(lambda _: (refs, {"method": None, "recognizer": entry}), vacuum=True)


def read_lineage(manifest: Manifest) -> Lineage | None:
    """Return the lineage of the recognizer in ``manifest``, or None if it holds no recognizer."""
    entry = manifest.body.get("recognizer")
    if not entry:
        return None
    # Format 1 has no lineage, so each version counts as a separate training.
    return Lineage.from_json({"training": manifest.id, "states": [manifest.id]} | entry)


def _get_segment_keys(manifest: Manifest) -> list[str]:
    entry = manifest.body.get("recognizer") or {}
    return entry.get("keys", [])


def _read_arrays(segments: Sequence[Segment]) -> dict[str, Array]:
    return {name: array.read() for segment in segments for name, array in segment.arrays.items()}


def _hash_arrays(arrays: dict[str, Array], salt: str) -> str:
    """Return a segment's content key: a hash of ``salt`` and each array's name, shape, dtype and values."""
    hasher = xxh3_128(salt.encode())
    for name, array in arrays.items():
        hasher.update(f"{name} {array.shape} {array.dtype}".encode())
        hasher.update(repr(array.tolist()).encode() if array.dtype.kind == "T" else array.tobytes())
    return hasher.hexdigest()
