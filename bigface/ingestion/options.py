"""The options of an ingest, for Python, the command line and job files."""

from dataclasses import dataclass
from typing import Any, Literal

from bigface.errors import InputError, Parameter, require_choice
from bigface.options import make_option


@dataclass(frozen=True)
class IngestOptions:
    """The options that `bigface.ingest` documents. The field names are also the CLI flags and the job keys."""

    faces: str = make_option(
        "auto", "detect finds the face in each photo, and cropped takes it as it is.", metavar="HOW"
    )
    append: bool = make_option(False, "Add what the store does not have yet.")
    sync: bool = make_option(False, "Make the store follow the source: also move and hide photos.")
    overwrite: bool = make_option(False, "Replace the store.")
    skip_bad: bool | Literal["few"] = make_option(False, "List photos that cannot be used, and go on.")
    restore: bool | tuple[str, ...] = make_option(False, "Also add photos and people that were removed or erased.")
    max_vanished: float = make_option(0.2, "The share of its photos that a sync may find gone.", metavar="SHARE")
    network: str | None = make_option(None, "An ArcFace-style network to describe faces with.", metavar="FILE.onnx")
    network_channels: str | None = make_option(None, "Its channel order: rgb or bgr. [default: rgb]", metavar="ORDER")
    network_scaling: str | None = make_option(
        None, "Its input range: -1..1, 0..1, 0..255 or imagenet. [default: inferred from the file]", metavar="RANGE"
    )
    network_size: object = make_option(
        None, "Its input size. [default: as the file declares, or 112x112]", metavar="WxH"
    )
    pixels: bool = make_option(
        True, "Keep the crops of detected faces, or only their descriptors.", "--pixels/--no-pixels"
    )
    size: object = make_option(
        None, "Of cropped faces, such as 92x112. [default: chosen from the photos]", metavar="WxH"
    )
    colour: bool | None = make_option(None, "Keep the colour of cropped faces.", "--colour", "--color")
    fit: str | None = make_option(
        None, "For another aspect ratio: crop, pad or stretch. [default: crop]", metavar="HOW"
    )
    pattern: str | None = make_option(None, "Finds the person in a file's name, as its first group.", metavar="REGEX")
    label: str | None = make_option(None, "The column or variable that holds the label.", metavar="COLUMN")
    embedding_column: str | None = make_option(
        None, "The column or variable that holds the embeddings.", metavar="NAME"
    )
    labels: object = make_option(None, "For an array without labels: .npy, or text with one a line.", metavar="FILE")
    encoding: str = make_option("utf-8", "Of a list, or of the names in an archive.")

    def __post_init__(self) -> None:
        require_choice("faces", self.faces, ("auto", "detect", "cropped"))
        require_choice("skip_bad", self.skip_bad, (False, True, "few"))
        if self.overwrite and (self.append or self.sync):
            mode = Parameter("sync" if self.sync else "append", True)
            raise InputError(mode, " and ", Parameter("overwrite", True), " contradict each other. Choose one.")
        if not 0 <= self.max_vanished <= 1:
            raise InputError(
                Parameter("max_vanished", self.max_vanished), " is out of range. Give a fraction from 0 to 1."
            )
        if self.network is None and self.network_settings:
            setting = Parameter(f"network_{next(iter(self.network_settings))}")
            raise InputError(setting, " describes the input of a custom network. Also give ", Parameter("network"), ".")
        if self._detection_parameter and self._crop_parameter:
            raise InputError(
                self._crop_parameter,
                " resizes whole images, so it cannot be combined with ",
                self._detection_parameter,
                ", which detects faces. Choose one.",
            )

    @property
    def preprocessing_mode(self) -> str:
        """The value of ``faces``, or the one that the other options imply."""
        if self._detection_parameter:
            return "detect"
        return "cropped" if self._crop_parameter else "auto"

    @property
    def network_settings(self) -> dict[str, Any]:
        """The keyword arguments of `FaceReader.from_network` that were given."""
        settings = {"channels": self.network_channels, "scaling": self.network_scaling, "size": self.network_size}
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def _detection_parameter(self) -> Parameter | None:
        """The first option that requires face detection, if there is one."""
        if self.faces == "detect":
            return Parameter("faces", "detect")
        if self.network is not None:
            return Parameter("network")
        return None if self.pixels else Parameter("pixels", False)

    @property
    def _crop_parameter(self) -> Parameter | None:
        """The first option that requires cropped input, if there is one."""
        if self.faces == "cropped":
            return Parameter("faces", "cropped")
        return None if self.size is None else Parameter("size")
