"""Listing the files of a directory or an archive, and recognizing those that are not images."""

import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from bigface.errors import InputError, Parameter
from bigface.photos.decoding import ImageDecodeError, as_photo
from bigface.storage.addresses import Location

IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|p[bgpn]m|bmp|gif|tiff?|webp|jp2|j2k|avif|hei[cf]|jxl|dng|cr[23]|nef|arw|raw|psd)$",
    re.IGNORECASE,
)
# Not every name that starts with @ or #: a directory may be named after an account, such as @ann.
_SYSTEM_DIRECTORIES = (
    r"\.[^/]*|__MACOSX|__pycache__|lost\+found|Network Trash Folder|Temporary Items|TheVolumeSettingsFolder"
    r"|System Volume Information|FOUND\.[0-9]{3}|RECYCLE[RD]|[#@$]Recycle([ ._-]?Bin)?|Network Recycle Bin|trashbox"
    r"|[#@~]snapshots?|~snapsht|@Recently-Snapshot|@GMT-[0-9.-]+"
    r"|@(eaDir|tmp|sharebin|sharesnap|Transcode|__thumb|Syno(Resource|Drive|logyDrive|Finder[^/]*))|[^/]*\.lrdata"
)
_SYSTEM_FILES = r"(eh)?thumbs\.db(:encryptable)?|desktop\.ini|Icon\r|readme|license|licence|copying|~\$[^/]*"
_DOCUMENT_SUFFIXES = (
    "txt|md|rst|csv|tsv|json|xml|ya?ml|toml|ini|log|info|pts|html?|pdf|docx?|xlsx?|pptx?|od[pst]|rtf|py|ipynb|sh|m"
    "|url|lnk|db|md5|sha256"
)
_VIDEO_SUFFIXES = (
    "mov|qt|mp4|m4v|mp(~[0-9]+)?|3gpp?|3g2|avi|mkv|webm|wmv|asf|flv|f4v|mpe?g|m2v|m2?ts|m2t|ts|vob|ogv|mxf|mod|tod|dv"
    "|divx|rm|rmvb|insv|braw|r3d|h26[45]|hevc"
)
_AUDIO_SUFFIXES = "wav|mp3|m4a|aac|flac|og[ag]|opus|wma|amr|aiff?|caf"
# Edits, subtitles, indexes, and the thumbnails and proxies of videos.
_SIDECAR_SUFFIXES = (
    "xmp|aae|dop|pp3|on1|cos|acr|lrcat|srt|vtt|gpx|thm|lrv|lrf|moi|modd|moff|cpi|mpl|bdm|bnp|ctg|ifo|bup"
)
_IGNORED_PATH = re.compile(
    rf"(^|/)({_SYSTEM_DIRECTORIES})(/|$)|(^|/)({_SYSTEM_FILES})$|@Syno(Resource|EAStream)$|:Zone\.Identifier$"
    rf"|\.({_DOCUMENT_SUFFIXES}|{_VIDEO_SUFFIXES}|{_AUDIO_SUFFIXES}|{_SIDECAR_SUFFIXES})$",
    re.IGNORECASE,
)
# MP4 and QuickTime, but not HEIF or AVIF, which have the same container; Matroska; AVI; MPEG; ASF; FLV; Ogg.
_VIDEO_SIGNATURE = re.compile(
    rb"....(ftyp(iso|mp4|qt|3g|M4|avc1|XAVC|MSNV|dash)|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI|\0\0\x01[\xba\xb3]"
    rb"|0&\xb2u|FLV\x01|OggS",
    re.DOTALL,
)
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def is_ignored_file(name: str) -> bool:
    """Return whether the path ``name`` is a hidden or system file, a document, a video, audio or a sidecar."""
    return bool(_IGNORED_PATH.search(name))


def is_text_file(name: str, data: Any) -> bool:
    """Return whether the bytes ``data`` are plain text or a video, and ``name`` has no image suffix."""
    header = bytes(data[:4096])
    if not header or IMAGE_SUFFIX.search(name) or re.match(rb"P[1-7]\s", header):
        return False
    return bool(_VIDEO_SIGNATURE.match(header)) or not re.search(rb"[\x00-\x08\x0e-\x1f]", header)


class FileEntry(NamedTuple):
    """A file that is read on demand."""

    name: str
    stat: Callable[[], tuple[int, str]]
    """Returns its size in bytes, and an etag that changes whenever its content does."""
    read: Callable[[], Any]
    is_picklable: bool
    """Whether ``read`` can be called from another thread or process, and after the listing has advanced."""


def make_stored_entry(directory: Location, key: str, name: str | None = None) -> FileEntry:
    """Return the entry of the file ``key`` in ``directory``. Its name is ``name``, or else ``key``."""
    return FileEntry(name or key, partial(directory.stat_file, key), partial(directory.read, key), is_picklable=True)


def make_memory_entry(name: str, image: Any, etag: str = "") -> FileEntry:
    """Return an entry of size 0 for an ``image`` that is already in memory."""
    return FileEntry(name, partial(_get_fixed_stat, 0, etag), partial(as_photo, image), is_picklable=True)


def escape_file_name(name: str) -> str:
    """Return ``name`` with its undecodable bytes, which are surrogates, as backslash escapes."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class FileTree:
    """A directory, zip or tar archive that can be listed repeatedly. An archive is never unpacked to disk."""

    location: Location
    is_archive: bool
    encoding: str = "utf-8"
    """The encoding of the member names of an archive."""
    excluded_location: Location | None = None
    """The store that is being written, which may be inside the directory."""

    def iter_files(self) -> Iterator[FileEntry]:
        """Yield every file, recursively, named by its relative path."""
        return self._iter_archive_files() if self.is_archive else self._iter_directory_files()

    def _iter_directory_files(self) -> Iterator[FileEntry]:
        excluded_prefix = self.excluded_location and f"{self.excluded_location}/".removeprefix(f"{self.location}/")
        for key, stat in self.location.iter_files(include_unreadable=True):
            if not (excluded_prefix and key.startswith(excluded_prefix)):
                yield FileEntry(key, stat, partial(self.location.read, key), is_picklable=True)

    def _iter_archive_files(self) -> Iterator[FileEntry]:
        _, archive_etag = self.location.parent.stat_file(self.location.name)
        iter_members = _iter_zip_members if self.location.name.lower().endswith(".zip") else _iter_tar_members
        with self.location.parent.open(self.location.name) as stream, self._translate_archive_errors():
            for name, size_bytes, etag, read in iter_members(stream, self.encoding):
                stat = partial(_get_fixed_stat, size_bytes, etag or archive_etag)
                yield FileEntry(_normalize_member_name(name), stat, partial(_read_member, read), is_picklable=False)

    @contextmanager
    def _translate_archive_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise InputError(
                f"The file names in {self.location} are not {self.encoding}. Specify their encoding, as in ",
                Parameter("encoding", "cp437"),
                ".",
            ) from None
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, OSError) as error:
            raise InputError(f"{self.location} is truncated or is not an archive ({error}). Copy it again.") from None


def _read_member(read: Callable[[], bytes]) -> bytes:
    """Call ``read``, and convert any failure to `ImageDecodeError`, so that only this member is skipped."""
    try:
        return read()
    except ImageDecodeError:
        raise
    except Exception as error:  # Each decompressor has its own exception types.
        raise ImageDecodeError(f"cannot be read from the archive ({error})") from None


def _normalize_member_name(name: str) -> str:
    """Return ``name`` as a relative POSIX path. Nothing is unpacked, so a leading ``..`` is dropped."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _get_fixed_stat(size_bytes: int, etag: str) -> tuple[int, str]:
    """Return the arguments. Unlike a lambda, a partial of this function is picklable."""
    return size_bytes, etag


_ArchiveMember = tuple[str, int, str, Callable[[], bytes]]
"""The name, the size in bytes, the etag (empty if the format has none), and a function that reads the content."""


def _iter_zip_members(stream: Any, encoding: str) -> Iterator[_ArchiveMember]:
    with zipfile.ZipFile(stream, metadata_encoding=encoding) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                etag = f"{member.file_size} {member.CRC}"
                yield member.filename, member.file_size, etag, partial(archive.read, member)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a corrupt or missing header, which tarfile would treat as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def _iter_tar_members(stream: Any, encoding: str) -> Iterator[_ArchiveMember]:
    with tarfile.open(fileobj=stream, encoding=encoding, errors="strict", tarinfo=_StrictTarInfo) as archive:

        def read_content(member: tarfile.TarInfo) -> bytes:
            if not member.isfile():
                raise ImageDecodeError("is a link: make the archive with tar --dereference --hard-dereference")
            return archive.extractfile(member).read()  # type: ignore[union-attr]

        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would cache every header.
            if not member.isdir():
                yield member.name, member.size, "", partial(read_content, member)
