"""The reference pages and the citation file say what the code does."""

import ast
import dataclasses
import inspect
import re
from functools import reduce

import faceveil
from faceveil.evaluation import comparison, results
from faceveil.metrics import results as metric_results
from tests.conftest import ROOT
from tests.pages import read_code_blocks

RESULT_MODULES = (results, comparison, metric_results)
PYTHON, JSON = (ROOT / "docs/reference" / name for name in ("python.md", "json.md"))


def find_code_spans(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def format_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))


def normalize_arguments(arguments):
    return ast.dump(ast.parse(f"def f{arguments}: pass"))


def test_python_reference_has_every_public_signature():
    calls = dict(re.findall(r"(?ms)^([\w.]+)(\(.*?\))\n(?=\S|\Z)", "".join(read_code_blocks(PYTHON, "text"))))
    for name, written in calls.items():
        real = format_parameters(reduce(getattr, name.split("."), faceveil))
        assert normalize_arguments(written) == normalize_arguments(real), f"{name}{real}"
    text = PYTHON.read_text(encoding="utf-8")
    assert {name for name in faceveil.__all__ if name.islower()} <= calls.keys()
    assert [name for name in faceveil.__all__ if name not in text] == []
    for owner, member in re.findall(r"`(Templates|Head)\.(\w+)`", text):
        result_type = getattr(faceveil, owner)
        assert member in {*dir(result_type), *(field.name for field in dataclasses.fields(result_type))}


def test_json_reference_tables_match_the_result_types():
    sections = dict(re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", JSON.read_text(encoding="utf-8")))
    assert "Leakage" in sections
    for name, text in sections.items():
        result_type = next(getattr(module, name) for module in RESULT_MODULES if hasattr(module, name))
        keys = find_code_spans(" ".join(re.findall(r"(?m)^\|(.*?)\|", text)))
        assert keys == {*result_type.model_fields, *result_type.model_computed_fields}, name


def test_json_reference_names_every_nested_key_and_enum_value():
    words = find_code_spans(JSON.read_text(encoding="utf-8")) | find_code_spans(
        (ROOT / "docs/how-to/comparing.md").read_text(encoding="utf-8")
    )
    head_type_names = faceveil.schema("head")["$defs"].keys() | {"HeadRecord"}
    for name, definition in faceveil.schema("comparison")["$defs"].items():
        assert name in head_type_names or set(definition.get("properties") or definition["enum"]) <= words, name


def test_citation_has_the_package_version():
    assert f"\nversion: {faceveil.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
