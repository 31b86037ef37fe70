"""The schema and the parser of a job file. docs/jobs.md lists its keys."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from bigface.errors import InputError
from bigface.execution.budget import parse_size as parse_memory
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers.csv_manifest import iter_text_lines
from bigface.jobs.error_formatting import format_job_key
from bigface.jobs.sections import ClusterSection, GateSection, PathSetting, Seconds, Section, format_first_error
from bigface.photos.crop_resizer import parse_size
from bigface.recognition.options import RecognizerOptions, parse_rate
from bigface.storage.addresses import PathLike, resolve_location


def _create_section_class(options_class: type, excluded_keys: tuple[str, ...] = (), **overrides: Any) -> type[Section]:
    """Return a table class with the fields of the dataclass ``options_class``.

    ``overrides`` adds or replaces keys, each as a pair of type and default.
    """
    definitions: dict[str, Any] = {
        field.name: (field.type, field.default) for field in fields(options_class) if field.name not in excluded_keys
    }
    return create_model(options_class.__name__, __base__=Section, **(definitions | overrides))


def _parse_false_accept(value: Any) -> Any:
    """Convert a number or a string such as ``"1%"`` to a rate. TOML has no None, so 0 disables calibration."""
    rate = parse_rate(value) if isinstance(value, str) else value
    return rate or None


_RecognizerSection = _create_section_class(
    RecognizerOptions, false_accept=(Annotated[float | None, BeforeValidator(_parse_false_accept)], 0.01)
)
_IngestSection = _create_section_class(
    IngestOptions,
    # In a job file, overwrite would replace the store on every run, and restore would undo every erasure.
    excluded_keys=("append", "sync", "overwrite", "restore"),
    mode=(Literal["sync", "append"], "sync"),
    skip_bad=(bool | Literal["few"], "few"),
    size=(Annotated[Any, AfterValidator(parse_size)], None),
    network=(PathSetting | None, None),
    labels=(PathSetting | None, None),
)


def _parse_recognizer_table(table: Any) -> RecognizerOptions:
    """Validate the table [recognizer], including the settings of its method."""
    options = RecognizerOptions(**vars(_RecognizerSection.model_validate(table)))
    options.resolve_method()
    return options


def _parse_ingest_table(table: Any, info: ValidationInfo) -> IngestOptions:
    """Validate the table [ingest]. Its key ``mode`` sets the option ``sync`` or ``append``."""
    values = dict(_IngestSection.model_validate(table, context=info.context))
    mode = values.pop("mode")
    values[mode] = True
    return IngestOptions(**values)


def options_to_json(options: RecognizerOptions) -> dict[str, Any]:
    """Return the stored form of ``options``. Its keys and their order are inputs of `DatasetSnapshot.key`."""
    return {
        "false_accept": options.false_accept,
        "threshold": options.threshold,
        "method": options.method,
        "settings": options.settings,
        "features": options.features,
        "metric": options.metric,
        "match": options.match,
        "n_neighbors": options.n_neighbors,
    }


def options_from_json(entry: dict[str, Any]) -> RecognizerOptions:
    """Invert `options_to_json`. A key that an earlier release did not store takes its default."""
    entry = options_to_json(RecognizerOptions()) | entry
    return RecognizerOptions(
        false_accept=entry["false_accept"] or None,  # Format 1 stores 0 in place of None.
        threshold=entry["threshold"],
        method=entry["method"],
        settings=entry["settings"],
        features=entry["features"],
        metric=entry["metric"],
        match=entry["match"],
        n_neighbors=entry["n_neighbors"],
    )


class Job(Section):
    """A validated job file, with absolute paths."""

    source: PathSetting | None = None
    store: PathSetting
    models: PathSetting
    memory: Annotated[Any, AfterValidator(parse_memory)] = None
    deadline: Seconds = 24 * 3600.0
    checkpoint_every: Seconds = 300.0
    keep: Annotated[int, Field(ge=2)] = 10
    metrics_file: PathSetting | None = None
    ingest: Annotated[Any, PlainValidator(_parse_ingest_table)] = Field({}, validate_default=True)
    """`IngestOptions`."""
    recognizer: Annotated[Any, PlainValidator(_parse_recognizer_table)] = RecognizerOptions()
    """`RecognizerOptions`."""
    gate: GateSection = GateSection()
    cluster: ClusterSection = ClusterSection()

    @model_validator(mode="after")
    def _check_models_path(self) -> Self:
        if self.models == self.store or f"{self.models}/".startswith(f"{self.source}/"):
            raise ValueError("models must be a separate directory, outside source and store")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The stored form of the settings that determine which model is trained, and whether it is published."""
        return {"recognizer": options_to_json(self.recognizer), "gate": self.gate.to_json()}


class JobFileError(InputError):
    """The job file is unreadable or invalid. No work has started."""


def read_job(path: PathLike | Job) -> Job:
    """Parse and validate the job file at ``path``, or raise `JobFileError`. A `Job` is returned unchanged."""
    if isinstance(path, Job):
        return path
    location = resolve_location(Path(path))
    try:
        text = "\n".join(line.rstrip("\r\n") for line in iter_text_lines(location, "utf-8"))
        return Job.model_validate(tomllib.loads(text), context={"directory": Path(str(location.parent))})
    except OSError as error:
        raise JobFileError(f"The job file {location} cannot be read: {error.strerror}. Check the path.") from None
    except tomllib.TOMLDecodeError as error:
        raise JobFileError(
            f"{location} is not valid TOML: {error}. Put text in straight quotes, and use / in paths."
        ) from None
    except ValidationError as error:
        raise JobFileError(f"{location}: {format_first_error(error, format_job_key)}") from None
    except InputError:
        raise JobFileError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
