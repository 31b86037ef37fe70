"""The index of an ingest's uncommitted segments, from which a later run resumes after an interruption."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

from bigface.dataset.writing import STAGING_DIRECTORY
from bigface.errors import DamagedStoreError
from bigface.storage.addresses import Location
from bigface.storage.segments import Segment, SegmentRef, parse_base_version
from bigface.storage.store import Manifest


@dataclass(frozen=True)
class StagingArea:
    """One entry file for each written segment, in the store's `STAGING_DIRECTORY`."""

    location: Location
    settings_hash: str
    """A hash of all the settings on which the segments depend."""

    def add_entry(self, segment_ref: SegmentRef) -> None:
        entry_key = f"{STAGING_DIRECTORY}/{self.settings_hash}-{time.time_ns()}"
        with suppress(FileNotFoundError):  # Another ingest has just finished, and is deleting the directory.
            self.location.replace_file(entry_key, json.dumps(segment_ref.to_json()).encode())

    def list_segments(self, base: Manifest) -> list[Segment]:
        """Return the intact staged segments that can be committed on top of ``base``, oldest first."""
        committed_ids = {segment_ref.id for segment_ref in base.segments}
        all_entry_names = self.location.list_children(STAGING_DIRECTORY)
        segments = []
        for entry_name in sorted(name for name in all_entry_names if name.startswith(self.settings_hash)):
            with suppress(FileNotFoundError, DamagedStoreError, ValueError, KeyError, TypeError):
                entry = json.loads(bytes(self.location.read(f"{STAGING_DIRECTORY}/{entry_name}")))
                segment_ref = SegmentRef.from_json(entry)
                if segment_ref.id in committed_ids:
                    continue
                if (parse_base_version(segment_ref.id) or 0) >= base.last_vacuum_version:
                    segment = Segment.open(self.location, segment_ref)
                    if not segment.find_damage():
                        segments.append(segment)
        return segments

    def delete_entries(self) -> None:
        """Delete the entries of all ingests. A concurrent one only loses its ability to resume."""
        with suppress(OSError):
            self.location.delete_recursive(STAGING_DIRECTORY)
