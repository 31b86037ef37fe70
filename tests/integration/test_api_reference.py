"""The public API has complete numpydoc docstrings, their examples run, and docs/api.md is generated from them."""

import doctest
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

generator = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "docs/generate_api.py"))


def collect_public_api():
    """Return the docstring of every public object and member by name, and the subset of them that users call."""
    docstrings = {}
    callables = {}
    for item in generator.list_public_objects():
        docstrings[item.name] = generator.get_docstring(item.value)
        is_class = inspect.isclass(item.value)
        if not is_class or generator.has_public_constructor(item):
            callables[item.name] = item.value
        for member in generator.list_members(item.value) if is_class else []:
            name = f"{item.name}.{member.name}"
            docstrings[name] = generator.get_docstring(member.value)
            if not member.is_property:
                callables[name] = member.value
    return docstrings, callables


DOCSTRINGS, CALLABLES = collect_public_api()


def test_reference_is_up_to_date():
    is_up_to_date = generator.OUTPUT_PATH.read_text(encoding="utf-8") == generator.render_reference()
    assert is_up_to_date, "docs/api.md is stale. Run: python docs/generate_api.py"


def test_every_public_name_has_a_summary():
    assert [name for name, docstring in DOCSTRINGS.items() if not generator.parse_sections(docstring)[""]] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_lists_exactly_the_parameters(name):
    section = generator.parse_sections(DOCSTRINGS[name]).get("Parameters", "")
    documented_names = generator.list_entry_names(section)
    parameters = generator.list_parameters(CALLABLES[name])
    expected_names = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    assert expected_names - documented_names == set()

    # The docstring may describe **options as a whole, or list the keywords that it accepts.
    accepts_keywords = len(expected_names) < len(parameters)
    assert bool(documented_names - expected_names) == accepts_keywords, documented_names - expected_names


@pytest.mark.parametrize("name", [name for name, value in CALLABLES.items() if not inspect.isclass(value)])
def test_docstring_describes_the_return_value(name):
    returns_value = inspect.signature(CALLABLES[name]).return_annotation is not None
    sections = generator.parse_sections(DOCSTRINGS[name])
    description = sections.get("Returns") or sections.get("Yields")
    assert description or not returns_value


@pytest.mark.parametrize("name", [name for name, docstring in DOCSTRINGS.items() if ">>>" in docstring])
def test_docstring_examples_run(name, request, tmp_path, monkeypatch):
    if name.startswith("FaceReader"):
        request.getfixturevalue("networks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    examples = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(examples).failed == 0
