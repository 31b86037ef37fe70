"""Write docs/api.md from the docstrings of the public API.

python docs/generate_api.py
"""

import ast
import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import bigface

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by docs/generate_api.py. Do not edit. -->

`bf` is `import bigface as bf`. [Terms](terms.md) defines the vocabulary. The estimators and `Recognizer` also have the
methods that they inherit from scikit-learn, such as `get_params` and `fit_transform`."""

# The heading of each exported name, by the package that defines it.
HEADINGS = {
    "ingestion": "Face sets",
    "dataset": "Face sets",
    "recognition": "Recognition",
    "evaluation": "Evaluation",
    "auditing": "Audit",
    "jobs": "Jobs",
    "estimators": "Methods",
    "photos": "Images",
    "errors": "Errors",
}
# The public objects that `bigface` does not export: results, base classes, plots and image reading.
UNEXPORTED_NAMES = {
    "dataset.ingest_report": ["IngestReport"],
    "recognition.results": [
        "Identification",
        "IdentifiedFace",
        "Match",
        "Verification",
        "Evidence",
        "LabelIssue",
        "LowQualityImage",
    ],
    "recognition.file_inputs": ["IdentificationStream"],
    "evaluation.evaluate": ["Evaluation"],
    "evaluation.results": ["IdentityErrors"],
    "evaluation.plots": ["cmc", "roc", "det", "open_set", "by_dimension", "projection", "faces"],
    "estimators.base": ["BaseSubspaceTransformer"],
    "estimators.incremental": ["IncrementalSubspaceTransformer"],
    "photos.decoding": ["as_photo"],
    "photos.reader": ["FaceReader", "Face", "Box"],
}
# These classes also have members for other packages of bigface. The reference shows only the members listed here.
SHOWN_MEMBERS = {
    "BaseSubspaceTransformer": "fit partial_fit transform inverse_transform components_ mean_ n_components_ "
    "landmarks_ gamma_",
    "Recognizer": "fit predict score identify verify transform enroll remove rename set_params",
    "FaceSet": "open from_arrays append rename remove erase is_erased compact column files select labelled_by info "
    "path version shape dtype reader has_pixels images descriptors boxes labels people columns",
    "IngestReport": "faces added already_present moved vanished retained removed_earlier passed_over skipped no_face "
    "toss_ups duplicates",
    "Identification": "person matches faces",
    "Evaluation": "name features seconds protocol mean spread interval values worst_people curves to_json report",
    "Audit": "mislabelled same_person mixed near_duplicates unusable findings to_json report",
    "FaceReader": "faces detect_faces from_network fit_to_images",
    "BigfaceError": "",
}
ENTRY_SECTIONS = {"Parameters", "Other Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns", "See Also"}


class PublicObject(NamedTuple):
    heading: str
    name: str
    """The name by which users refer to it, such as ``bf.ingest``."""
    value: Any


class Entry(NamedTuple):
    """An item of a numpydoc section such as Parameters."""

    names: str
    """One name, or several separated by commas."""
    type_name: str
    description: str


class Member(NamedTuple):
    name: str
    value: Any
    is_property: bool


def list_public_objects() -> list[PublicObject]:
    """Return the public classes and functions, in the order of the reference."""
    values = {f"bf.{name}": getattr(bigface, name) for name in bigface.__all__ if name != "__version__"}
    for module_name, names in UNEXPORTED_NAMES.items():
        module = import_module(f"bigface.{module_name}")
        prefix = "plots." if module_name == "evaluation.plots" else ""
        values |= {prefix + name: getattr(module, name) for name in names}
    objects = [PublicObject(HEADINGS[value.__module__.split(".")[1]], name, value) for name, value in values.items()]
    heading_order = list(HEADINGS.values())
    return sorted(objects, key=lambda item: heading_order.index(item.heading))


def is_defined_by_bigface(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("bigface.")


def is_shown(cls: type, member_name: str) -> bool:
    """Return whether the reference shows this member of ``cls``."""
    for base in cls.__mro__:
        if base.__name__ in SHOWN_MEMBERS:
            return member_name in SHOWN_MEMBERS[base.__name__].split()
    return not member_name.startswith("_")


def list_documenting_classes(cls: type) -> list[type]:
    """Return ``cls`` and its bigface base classes, except those that an entry of their own already covers."""
    public_values = [item.value for item in list_public_objects()]
    public_bases = [base for base in cls.__mro__[1:] if base in public_values]
    covered = {ancestor for base in public_bases for ancestor in base.__mro__}
    return [base for base in cls.__mro__ if is_defined_by_bigface(base) and base not in covered]


def parse_class_body(cls: type) -> list[ast.stmt]:
    definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    assert isinstance(definition, ast.ClassDef)
    return definition.body


def list_members(cls: type) -> list[Member]:
    """Return the public methods and properties of ``cls``.

    The names come from the source, which omits the members that scikit-learn adds, depending on its version.
    """
    members: dict[str, Member] = {}
    for base in list_documenting_classes(cls):
        for node in parse_class_body(base):
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            # An override without a docstring has that of its base class.
            if node.name not in members or not members[node.name].value.__doc__:
                is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
                members[node.name] = Member(node.name, getattr(base, node.name), is_property)
    return list(members.values())


def list_attributes(cls: type) -> list[Entry]:
    """Return the documented attributes, dataclass fields and properties of ``cls`` that the reference shows."""
    field_names = {field.name for field in fields(cls) if is_shown(cls, field.name)} if is_dataclass(cls) else set()
    entries = []
    for base in list_documenting_classes(cls):
        sections = parse_sections(get_docstring(base))
        entries += [entry for entry in parse_entries(sections.get("Parameters", "")) if entry.names in field_names]
        entries += parse_entries(sections.get("Attributes", ""))
    for name, value, is_property in list_members(cls):
        if is_property and is_shown(cls, name) and all(entry.names != name for entry in entries):
            entries.append(Entry(name, "", parse_sections(get_docstring(value))[""]))
    return entries


def get_docstring(value: Any) -> str:
    """Return the docstring that the source gives ``value``: neither an inherited nor a generated one."""
    if inspect.isclass(value):
        return ast.get_docstring(ast.Module(parse_class_body(value), [])) or ""
    return inspect.cleandoc(value.__doc__ or "")


def parse_sections(docstring: str) -> dict[str, str]:
    """Return the text of each section of a numpydoc docstring. The key of the leading description is empty."""
    parts = ["", *re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)]
    return {name: text.strip("\n") for name, text in zip(parts[::2], parts[1::2], strict=True)}


def parse_entries(section: str) -> list[Entry]:
    entries = []
    for entry in filter(None, re.split(r"\n+(?=\S)", section)):
        header, _, description = entry.partition("\n")
        names, _, type_name = header.partition(" : ")
        entries.append(Entry(names.strip(), type_name.strip(), description))
    return entries


def list_entry_names(section: str) -> set[str]:
    """Return the names that a section such as Parameters describes."""
    return {name.strip(" *") for names, _, _ in parse_entries(section) for name in names.split(",")}


def list_parameters(value: Any) -> list[inspect.Parameter]:
    return [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]


def has_public_constructor(item: PublicObject) -> bool:
    """Return whether users call the class ``item``. They only receive instances of the others."""
    is_exported_estimator = item.name.startswith("bf.") and hasattr(item.value, "get_params")
    return is_exported_estimator or item.name == "FaceReader"


def format_signature(name: str, value: Any) -> str:
    """Return the call signature without annotations, since the docstring gives the types."""
    parameters = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in list_parameters(value)]
    signature = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 120, subsequent_indent="    ")
    return f"```text\n{signature}\n```"


def format_inline(text: str) -> str:
    """Convert reStructuredText to one line of Markdown."""
    return " ".join(text.replace("``", "`").split())


def format_entries(entries: list[Entry]) -> str:
    lines = []
    for names, type_name, description in entries:
        line = f"- `{names}`"
        if type_name:
            line += f" ({format_inline(type_name)})"
        if description:
            line += f": {format_inline(description)}"
        lines.append(line)
    return "\n".join(lines)


def format_sections(sections: dict[str, str]) -> list[str]:
    """Return the Markdown paragraphs for the sections of a docstring."""
    paragraphs = []
    for name, text in sections.items():
        if name:
            paragraphs.append(f"**{name}**")
        if name in ENTRY_SECTIONS:
            paragraphs.append(format_entries(parse_entries(text)))
        elif name == "Examples":
            paragraphs.append(f"```pycon\n{text}\n```")
        else:
            paragraphs.append(text.replace("``", "`"))
    return paragraphs


def format_function(name: str, function: Any) -> list[str]:
    return [format_signature(name, function), *format_sections(parse_sections(get_docstring(function)))]


def format_class(item: PublicObject) -> list[str]:
    cls = item.value
    sections = parse_sections(get_docstring(cls))
    sections.pop("Attributes", None)  # list_attributes merges them with the fields and properties.
    paragraphs = []
    if has_public_constructor(item):
        paragraphs.append(format_signature(item.name, cls))
    else:
        sections.pop("Parameters", None)

    names_by_class = {other.value: other.name for other in list_public_objects()}
    base_names = [names_by_class[base] for base in cls.__mro__[1:] if base in names_by_class]
    if base_names:
        sections[""] += f"\n\nExtends {format_link(base_names[0])}."
    paragraphs += format_sections(sections)

    attributes = list_attributes(cls)
    if attributes:
        paragraphs += ["**Attributes**", format_entries(attributes)]
    for name, method, is_property in list_members(cls):
        if not is_property and is_shown(cls, name):
            paragraphs += [f"#### `{cls.__name__}.{name}`", *format_function(name, method)]
    return paragraphs


def format_link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def render_reference() -> str:
    """Return the text of docs/api.md."""
    groups: dict[str, list[PublicObject]] = {}
    for item in list_public_objects():
        groups.setdefault(item.heading, []).append(item)

    index_rows = ["| Section | Names |", "|---|---|"]
    for heading, items in groups.items():
        index_rows.append(f"| {heading} | {', '.join(format_link(item.name) for item in items)} |")

    paragraphs = [INTRODUCTION, "\n".join(index_rows)]
    for heading, items in groups.items():
        paragraphs.append(f"## {heading}")
        for item in items:
            paragraphs.append(f"### `{item.name}`")
            if not item.name.startswith("bf."):
                paragraphs.append(f"In `{item.value.__module__}`.")
            if inspect.isclass(item.value):
                paragraphs += format_class(item)
            else:
                paragraphs += format_function(item.name, item.value)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
