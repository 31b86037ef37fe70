"""The history of a model, by which `save` detects that it would discard edits of the stored one."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigface.linalg.blocks import Array

_MAX_STORED_STATES = 200
_MAX_EDITED_KEYS = 1000


@dataclass(frozen=True)
class Lineage:
    """A training, and the sequence of edits since."""

    training_id: str
    """A random identifier of the training."""
    state_ids: tuple[str, ...]
    """A random identifier for the trained state and for each edit. The last is the current state."""
    edited_keys: tuple[int, ...] | None = ()
    """The label keys of the edited identities. None means any: there are too many, or they were not recorded."""
    edited_from: str | None = None
    """The value of ``loaded_from`` at the latest edit."""
    loaded_from: str | None = None
    """The location from which the model was loaded."""

    @classmethod
    def create_initial(cls) -> Self:
        """Return the lineage of a new training."""
        training_id = _generate_id()
        return cls(training_id, (training_id,))

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        # Format 2 has a state for each edit, but no keys.
        edited_keys = entry.get("edited_keys", None if len(entry["states"]) > 1 else ())
        return cls(entry["training"], tuple(entry["states"]), None if edited_keys is None else tuple(edited_keys))

    def to_json(self) -> dict[str, Any]:
        return {
            "training": self.training_id,
            "states": list(self.state_ids[-_MAX_STORED_STATES:]),
            "edited_keys": None if self.edited_keys is None else list(self.edited_keys),
        }

    @property
    def is_edited(self) -> bool:
        return self.edited_keys != ()

    def with_edit(self, label_keys: Array) -> Self:
        """Return the lineage after an edit of the identities ``label_keys``."""
        edited_keys = None
        if self.edited_keys is not None:
            union = np.union1d(np.array(self.edited_keys, np.int64), label_keys)
            edited_keys = tuple(union.tolist()) if len(union) <= _MAX_EDITED_KEYS else None
        state_ids = (*self.state_ids, _generate_id())
        return replace(self, state_ids=state_ids, edited_keys=edited_keys, edited_from=self.loaded_from)

    def is_conflicting(self, stored: "Lineage", location: str) -> bool:
        """Return whether ``stored`` has edits that this model lacks, or has replaced the model it was edited from."""
        is_related = stored.training_id == self.training_id or location == self.edited_from
        return is_related and stored.state_ids[-1] not in self.state_ids

    def mask_edited_keys(self, label_keys: Array) -> Array:
        """Return a mask of the ``label_keys`` whose identities may have been edited."""
        if self.edited_keys is None:
            return np.ones(len(label_keys), bool)
        return np.isin(label_keys, np.array(self.edited_keys, np.int64))


def _generate_id() -> str:
    return uuid.uuid4().hex[:16]
