"""The base class and value types of a job file's tables, and the tables [gate] and [cluster]."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Self

from dask.utils import parse_timedelta
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from bigface.errors import BigfaceError, ParameterFormatter, format_flag
from bigface.execution.cluster import get_worker_timeout
from bigface.storage.addresses import resolve_location


def _resolve_path(path: str, info: ValidationInfo) -> str:
    """Return an absolute path or URL. A relative ``path`` starts at the job file's directory, if there is one."""
    if not path.strip():
        raise ValueError("a path cannot be empty")
    if "://" in path or not info.context:
        return str(resolve_location(path))
    return str(resolve_location(info.context["directory"] / Path(path).expanduser()))


def _parse_duration(duration: Any) -> float:
    """Convert a number of seconds, or a string such as ``"10m"``, to seconds."""
    try:
        return float(parse_timedelta(duration))
    except (ValueError, KeyError, TypeError, IndexError):
        raise ValueError(f"{duration!r} is not a duration such as '90s', '10m' or '6h'") from None


PathSetting = Annotated[str, AfterValidator(_resolve_path)]
Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(gt=0)]


class Section(BaseModel):
    """An immutable, strictly typed table of a job file."""

    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        """Raise ValueError for the first unknown key, and suggest the closest valid one."""
        if not isinstance(table, dict):
            return table
        for key in table:
            if key not in cls.model_fields:
                matches = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
                valid_keys = ", ".join(cls.model_fields)
                hint = f"Did you mean {matches[0]!r}?" if matches else f"The keys here are {valid_keys}."
                raise ValueError(f"the key {key!r} is unknown. {hint}")
        return table


class GateSection(Section):
    """The table [gate]: the criteria for publishing a model."""

    enabled: bool = True
    keep_low_quality: bool = False
    min_accuracy: Fraction = 0.0
    max_drop: Fraction = 0.02
    confidence: Annotated[float, Field(ge=0, lt=1)] = 0.95

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys and their order are inputs of `DatasetSnapshot.key`."""
        return {
            "enabled": self.enabled,
            "keep_low_quality": self.keep_low_quality,
            "min_accuracy": self.min_accuracy,
            "max_drop": self.max_drop,
            "confidence": self.confidence,
        }


class ClusterSection(Section):
    """The table [cluster]: an existing Dask scheduler, or the local or Slurm workers to start."""

    scheduler: str | None = None
    workers: Count | None = None
    threads: Count = 1
    slurm: dict[str, Any] | None = None
    tls_ca: PathSetting | None = None
    tls_cert: PathSetting | None = None
    tls_key: PathSetting | None = None
    wait: Seconds = Field(default_factory=lambda: get_worker_timeout(default=120))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.scheduler and self.slurm is not None:
            raise ValueError("scheduler and slurm are different clusters. Choose one")
        if len({bool(self.tls_ca), bool(self.tls_cert), bool(self.tls_key)}) > 1:
            raise ValueError("TLS needs all three of tls_ca, tls_cert and tls_key")
        if self.scheduler and self.scheduler.startswith("tls://") != bool(self.tls_ca):
            raise ValueError("a tls:// scheduler address requires tls_ca, tls_cert and tls_key, and vice versa")
        return self


def format_first_error(error: ValidationError, format_parameter: ParameterFormatter = format_flag) -> str:
    """Return the first of the validation errors as ``table.key: message``."""
    details = error.errors()[0]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, BigfaceError):
        message = cause.format_message(format_parameter)
    elif details["type"] == "value_error":
        message = str(cause)
    elif details["type"] == "missing":
        message = "this key is missing"
    else:
        message = details["msg"]
    key_path = ".".join(map(str, details["loc"]))
    return f"{key_path}: {message}" if key_path else message
