"""Extracting the label of an image from its path."""

import re
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from bigface.errors import InputError, Parameter
from bigface.ingestion.readers.file_tree import IMAGE_SUFFIX, FileTree, is_ignored_file

LabelParser = Callable[[str], dict[str, str] | None]
"""Maps a relative path to its label, under the key "person", and any other columns. None if the path has no label."""

# Matches George_Bush_0001, "alice (2)" and subject01.happy, but not a camera's default name such as IMG_0001.
_LABELED_FILE_NAME = re.compile(
    r"(?!(?:img|dsc[nf]?|pxl|image|photo|pic|scan|screenshot|frame|face)[\W_0-9]*(?:[_\W]|$))"
    r"(?:(.*?[^_\-. ])(?:[_\-. ]+[0-9]+| ?\([0-9]+\))|([^.]*[0-9])\.[^.]+)",
    re.IGNORECASE,
)
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "gallery", "probe", "probes"}


def make_pattern_parser(pattern: str) -> LabelParser:
    """Return a parser that searches for ``pattern`` in the file name or, if it contains a slash, in the path.

    The group named ``person``, or else the first group, is the label. Other named groups become columns.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if not regex.groups:
        raise InputError(
            f"The pattern {pattern!r} has no group. Put parentheses around the label, as in '(subject[0-9]+)'."
        )

    def parse_path(path: str) -> dict[str, str] | None:
        match = regex.search(path if "/" in pattern else path.rpartition("/")[2])
        return {"person": match[1] or "", **match.groupdict("")} if match else None

    return parse_path


def infer_label_parser(tree: FileTree, has_label: Callable[[str], bool]) -> LabelParser:
    """Infer from the paths whether the labels are directory names, and at which depth, or parts of the file names.

    ``has_label`` returns whether the target already has an identity with a given label.
    """
    common_prefix: list[str] | None = None
    depths: set[int] = set()
    file_name_labels: set[str] = set()
    for file in tree.iter_files():
        directories = _split_directories(file.name)
        if not directories or is_ignored_file(file.name):
            continue
        pairs = zip(directories if common_prefix is None else common_prefix, directories, strict=False)
        common_prefix = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if not common_prefix:
            return partial(_parse_directory_label, 0)
        depths.add(len(directories))
        if len(file_name_labels) < 2:
            columns = _parse_file_name_label(file.name) or {}
            file_name_labels.add(columns.get("person", ""))
    if common_prefix is None:
        return _parse_file_name_label

    # All images are under one directory, which is either one identity or a wrapper around many.
    for depth, directory in enumerate(common_prefix):
        if has_label(directory):
            return partial(_parse_directory_label, depth)
    prefix_depth = len(common_prefix)
    if not tree.is_archive:
        if depths == {1} or (1 in depths and prefix_depth == 1):
            return partial(_parse_directory_label, 0)
        raise InputError(
            f"All images are in sub-folders of {tree.location / common_prefix[0]}. If those are identities, ingest "
            "that directory. If it is one identity, set ",
            Parameter("pattern"),
            " to '^([^/]+)/'.",
        )
    if depths != {prefix_depth}:
        return partial(_parse_directory_label, prefix_depth)
    if len(file_name_labels - {""}) > 1:
        return _parse_file_name_label
    return partial(_parse_directory_label, prefix_depth - 1)


def _split_directories(path: str) -> list[str]:
    """Return the directory names in ``path``, without the empty ones that consecutive slashes in an S3 key give."""
    return list(filter(None, path.split("/")[:-1]))


def _parse_directory_label(depth: int, path: str) -> dict[str, str] | None:
    """Take the directory at the 0-based ``depth`` of ``path`` as the label."""
    directories = _split_directories(path)[depth:]
    if len(directories) > 1 and directories[0].lower() in _SPLIT_NAMES:
        raise InputError(
            f"In {path}, {directories[0]!r} looks like a split and not an identity. "
            "Ingest only that directory, or set ",
            Parameter("pattern"),
            " to '(?P<split>[^/]+)/(?P<person>[^/]+)/[^/]+$'.",
        )
    return {"person": directories[0]} if directories else None


def _parse_file_name_label(path: str) -> dict[str, str] | None:
    """Take the start of the file name as the label, as `_LABELED_FILE_NAME` matches it."""
    stem = IMAGE_SUFFIX.sub("", path.rpartition("/")[2])
    match = _LABELED_FILE_NAME.fullmatch(stem)
    return {"person": match[1] or match[2]} if match else None
