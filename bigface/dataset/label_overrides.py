"""The renamed and erased labels of a face set, which every later ingest applies.

Former labels are stored only as keys. The *exact key* of a label identifies it. Its *folded key* is the same for all
its spellings, and serves only to find the label in other text.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from bigface.caching import cached_property
from bigface.dataset.batches import to_text_column
from bigface.dataset.label_matching import (
    TextRange,
    contains_tokens,
    fold_text,
    iter_token_runs,
    iter_word_runs,
    list_spellings,
)
from bigface.errors import InputError, Parameter
from bigface.execution.label_text import normalize_label
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.storage.store import Manifest

_FOLDED_KEY_MARKER = "~"


def hash_label(label: Any) -> str:
    """Return the exact key of ``label``: its length and hash, from which it can be recognized but not read."""
    text = normalize_label(label)
    return f"{len(text)}-{_hash_text(text)}"


def compute_folded_key(label: Any) -> str:
    """Return the key that all spellings of ``label`` have in common. It never equals an exact key."""
    return _format_folded_key(fold_text(normalize_label(label)))


def is_folded_key(key: str) -> bool:
    return _FOLDED_KEY_MARKER in key


def _format_folded_key(folded_text: str) -> str:
    return f"{len(folded_text)}-{_FOLDED_KEY_MARKER}{_hash_text(folded_text)}"


def _compute_keys(label: Any) -> set[str]:
    """Return the exact key of ``label`` and, unless its folded form is empty or a number, its folded key."""
    folded_text = fold_text(normalize_label(label))
    if not folded_text or folded_text.isdigit():
        return {hash_label(label)}
    return {hash_label(label), _format_folded_key(folded_text)}


def _get_text_length(key: str) -> int:
    """Return the length of the text that ``key`` was computed from."""
    return int(key.partition("-")[0])


@lru_cache(maxsize=4096)
def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()


@dataclass(frozen=True)
class LabelOverrides:
    """The renames, the erasure blocklist and the relabeling history in the manifest of a face set."""

    renamed: dict[str, str] = field(default_factory=dict)
    """Maps the key of a label in a source to its label in the face set."""
    erased: frozenset[str] = frozenset()
    """The keys of the erased labels."""
    restored: frozenset[str] = frozenset()
    """The keys of the labels that were erased and then restored."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Maps the keys of the other names and spellings of an erased identity to its exact key."""
    relabeled: dict[str, list[str]] = field(default_factory=dict)
    """Maps the keys of a label that is no longer in its source to the keys of the labels that its images moved to."""

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "LabelOverrides":
        """Invert `to_json` for the body of ``manifest``. Missing entries are empty."""
        return cls(
            renamed=manifest.body.get("renamed", {}),
            erased=frozenset(manifest.body.get("erased", ())),
            restored=frozenset(manifest.body.get("restored", ())),
            aliases=manifest.body.get("aliases", {}),
            relabeled=manifest.body.get("relabeled", {}),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the entries of the overrides in the body of a manifest."""
        return {
            "renamed": dict(self.renamed),
            "erased": sorted(self.erased),
            "restored": sorted(self.restored),
            "aliases": dict(self.aliases),
            "relabeled": dict(self.relabeled),
        }

    def resolve_label(self, source_label: str) -> str:
        """Return the label that ``source_label`` was renamed to, or ``source_label`` if it was not renamed."""
        return self.renamed.get(hash_label(source_label), source_label) if self.renamed else source_label

    def is_erased(self, label: Any) -> bool:
        return bool(self.erased) and hash_label(label) in self.erased

    def is_blocked(self, source_label: Any) -> bool:
        """Return whether the images that a source has under ``source_label`` belong to an erased identity."""
        return self.is_erased(source_label) and hash_label(source_label) not in self.renamed

    def has_history(self, label: Any) -> bool:
        """Return whether ``label``, which may have no rows, was erased, relabeled or the target of a rename."""
        return (
            self.is_erased(label)
            or hash_label(label) in self.relabeled
            or normalize_label(label) in self.renamed.values()
        )

    def is_erased_spelling(self, label: Any) -> bool:
        """Return whether a label is not erased, but differs from an erased one only in case, accents or separators."""
        folded_key = compute_folded_key(label)
        return folded_key in self.erased and folded_key in self.aliases and not self.is_erased(label)

    def find_erased_spellings(self, label: Any) -> list[str]:
        """Return the erased labels among the common spellings of ``label``. This needs no folded key."""
        return list(filter(self.is_erased, list_spellings(normalize_label(label))))

    def require_not_erased(self, labels: Iterable[Any]) -> None:
        """Raise InputError if one of ``labels`` is erased."""
        if not self.erased:
            return
        for label in labels:
            if self.is_erased(label):
                raise InputError(
                    f"{normalize_label(label)!r} was erased from this face set. That is undone only by an ingest with ",
                    Parameter("restore", True),
                    ".",
                )

    def apply_renames(self, labels: EncodedLabels) -> EncodedLabels:
        """Return ``labels`` with the renames applied. If no label changes, the same object is returned."""
        if not self.renamed:
            return labels
        old_classes = labels.classes.tolist()
        new_classes = [self._rename_typed_label(label) for label in old_classes]
        if new_classes == old_classes:
            return labels
        merged_labels = EncodedLabels.from_values(new_classes)
        return EncodedLabels(merged_labels.classes, merged_labels.indices[labels.indices])

    def _rename_typed_label(self, label: Any) -> Any:
        """Like `resolve_label`, for a label of any type. The result has the type of ``label``."""
        key = hash_label(label)
        return _parse_label(self.renamed[key], label) if key in self.renamed else label

    def with_restored(self, label: Any, with_aliases: bool = False) -> "LabelOverrides":
        """Return the overrides with ``label`` unblocked. ``with_aliases`` also restores its aliases, as renames."""
        alias_keys = {alias for alias, key in self.aliases.items() if with_aliases and key == hash_label(label)}
        restored_keys = self.erased & (_compute_keys(label) | alias_keys)
        return replace(
            self,
            renamed=self.renamed | dict.fromkeys(alias_keys, normalize_label(label)),
            erased=self.erased - restored_keys,
            restored=self.restored | restored_keys,
            aliases={alias: key for alias, key in self.aliases.items() if alias not in restored_keys},
        )

    def with_renamed(self, old_label: Any, new_label: Any) -> "LabelOverrides":
        """Return the overrides with a rename added. Earlier renames to ``old_label`` now lead to ``new_label``."""
        old_text = normalize_label(old_label)
        new_text = normalize_label(new_label)
        renamed = dict.fromkeys(_compute_keys(old_text), new_text)
        renamed |= {key: new_text if target == old_text else target for key, target in self.renamed.items()}
        return replace(
            self,
            renamed={key: target for key, target in renamed.items() if key not in _compute_keys(target)},
            relabeled=self._redirect_relabeled({hash_label(old_text): [hash_label(new_text)]}),
        )

    def with_relabelings(self, relabelings: Mapping[Any, Sequence[Any]], live_labels: Array) -> "LabelOverrides":
        """Return the overrides with ``relabelings``, which map former labels to the labels that have their images.

        The earlier entries of ``live_labels`` are dropped, because those labels are in use again.
        """
        new_entries = {
            key: sorted(map(hash_label, new_labels))
            for old_label, new_labels in relabelings.items()
            for key in _compute_keys(old_label)
        }
        relabeled = self._redirect_relabeled(new_entries)
        if relabeled:
            for label in live_labels.tolist():
                if hash_label(label) in relabeled:
                    for key in _compute_keys(label):
                        relabeled.pop(key, None)
        return replace(self, relabeled=relabeled | new_entries)

    def _redirect_relabeled(self, replacements: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return a copy of ``relabeled`` in which each target key is replaced by its ``replacements``, if any."""
        return {
            former_key: sorted({new_key for key in target_keys for new_key in replacements.get(key, [key])})
            for former_key, target_keys in self.relabeled.items()
        }

    def with_erased(self, label: Any) -> "LabelOverrides":
        """Return the overrides with ``label`` erased, together with the labels that were renamed to it.

        A former directory name is only redacted from text, since it may have been the label of another identity.
        """
        label_key = hash_label(label)
        former_keys = {key for key, target in self.renamed.items() if target == normalize_label(label)}
        renamed = {key: target for key, target in self.renamed.items() if key not in former_keys}
        former_keys |= {
            key for key, target_keys in self.relabeled.items() if is_folded_key(key) and target_keys == [label_key]
        }
        erased_keys = _compute_keys(label) | former_keys
        return replace(
            self,
            renamed=renamed,
            erased=self.erased | erased_keys,
            restored=self.restored - erased_keys,
            aliases=self.aliases | dict.fromkeys(erased_keys - {label_key}, label_key),
        )

    def with_spelling(self, label: Any) -> "LabelOverrides":
        """Erase a ``label`` for which `is_erased_spelling` holds, as an alias that is restored with the erased one."""
        if not self.is_erased_spelling(label):
            return self
        overrides = self.with_erased(label)
        label_key = hash_label(label)
        erased_key = self.aliases[compute_folded_key(label)]
        aliases = {alias: erased_key if key == label_key else key for alias, key in overrides.aliases.items()}
        return replace(overrides, aliases=aliases | {label_key: erased_key})

    def redact_columns(self, columns: dict[str, Array], labels: EncodedLabels) -> dict[str, Array]:
        """Return ``columns`` without erased labels, such as the one in a misfiled ``bob/alice_01.jpg``."""
        if not (self.erased and columns):
            return columns
        row_labels = [normalize_label(label) for label in labels.to_array().tolist()]
        return {
            name: to_text_column(list(map(self.redact_text, column.tolist(), row_labels)))
            for name, column in columns.items()
        }

    def redact_text(self, text: str, row_label: str) -> str:
        """Replace each erased label in ``text``, in any spelling, with ``~``.

        Only whole tokens match. Numbers and parts of ``row_label`` do not, because they denote no other identity.
        """
        if not self.erased:
            return text
        normalized_text = normalize_label(text)
        while True:
            text_range = self._find_by_folded_key(normalized_text, row_label)
            text_range = text_range or self._find_by_exact_key(normalized_text, row_label)
            if text_range is None:
                return text
            start, stop = text_range
            text = f"{normalized_text[:start]}~{normalized_text[stop:]}"
            normalized_text = text

    def _find_by_folded_key(self, text: str, row_label: str) -> TextRange | None:
        """Return the range of the first run of tokens in ``text`` whose folded key is erased, or None."""
        lengths = self._folded_lengths
        if not lengths:
            return None
        for text_range, folded_text in iter_token_runs(text, max(lengths)):
            is_erased = len(folded_text) in lengths and _format_folded_key(folded_text) in self.erased
            if is_erased and not contains_tokens(row_label, folded_text):
                return text_range
        return None

    def _find_by_exact_key(self, text: str, row_label: str) -> TextRange | None:
        """Return the range of the first erased label in ``text``, or None. Formats 1 and 2 have no folded keys."""
        for start, stop in iter_word_runs(text, self._exact_lengths):
            candidate = text[start:stop]
            if not candidate.isdigit() and candidate not in row_label and self.is_erased(candidate):
                return start, stop
        return None

    @cached_property
    def _exact_lengths(self) -> set[int]:
        return {_get_text_length(key) for key in self.erased if not is_folded_key(key)}

    @cached_property
    def _folded_lengths(self) -> set[int]:
        return {_get_text_length(key) for key in self.erased if is_folded_key(key)}


def _parse_label(text: str, example_label: Any) -> Any:
    """Convert ``text`` to the type of ``example_label``. Command lines and manifests hold every label as text."""
    try:
        if isinstance(example_label, bool):
            return {"True": True, "False": False}[text]
        if isinstance(example_label, bytes):
            return text.encode("latin-1")
        return type(example_label)(text)
    except (ValueError, KeyError):
        raise InputError(
            f"The labels of this face set have type {type(example_label).__name__}, such as {example_label!r}, "
            f"so {text!r} is not a valid label. Choose a label of that type."
        ) from None
