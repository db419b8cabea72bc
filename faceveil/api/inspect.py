"""`faceveil.inspect` and `faceveil.schema`: descriptions of files and of their JSON records."""

from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema

from faceveil.core.attributes import Attribute
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Json, PathLike, Provenance, Record
from faceveil.core.templates import TEXT_COLUMNS, Templates
from faceveil.evaluation.comparison import MethodComparison
from faceveil.evaluation.results import Audit
from faceveil.io.labels import LabelOptions
from faceveil.io.onnx_models import create_session, read_model_record
from faceveil.io.template_files import has_table_suffix, translate_read_errors
from faceveil.methods.head import Head
from faceveil.methods.record import HeadRecord
from faceveil.report.inspection import FusedModel, HeadFile, TemplatesFile


def inspect(file: PathLike, *, vector_type: str | None = None) -> Json:
    """Describe a head, a fused model or a templates file.

    Args:
        file: An ONNX file, a templates file, or a directory of part files.
        vector_type: The element type of vectors that are stored as raw bytes, such as "float16".

    Returns:
        The description as a dictionary, without any key, training hash or identity.

    Raises:
        FaceveilError: If `file` is missing, damaged or of an unsupported format.
    """
    return describe_file(file, vector_type).to_json()


def describe_file(file: PathLike, vector_type: str | None = None) -> HeadFile | FusedModel | TemplatesFile:
    """Return the typed description that `inspect` converts to JSON.

    Args:
        file: An ONNX file, a templates file, or a directory of part files.
        vector_type: The element type of vectors that are stored as raw bytes, such as "float16".

    Returns:
        The description, whose type depends on the kind of file.

    Raises:
        FaceveilError: If `file` is missing, damaged or of an unsupported format.
    """
    path, label_options = Path(file), LabelOptions(vector_type=vector_type)
    if not path.is_file() and not path.is_dir():
        raise FaceveilError(f"There is no file at {path}.")
    if path.suffix.lower() == ".onnx":
        return _describe_model(path)
    return _describe_table(path, label_options) if has_table_suffix(path) else _describe_array_file(path, label_options)


def _describe_model(path: Path) -> HeadFile | FusedModel:
    try:
        session = create_session(path, optimised=False)
    except Exception:  # onnxruntime's errors share no other base.
        raise FaceveilError(f"{path} is not an ONNX model that can be run.") from None
    try:
        if "protection" in (record := read_model_record(session, path)):
            shapes = {"input_shape": session.get_inputs()[0].shape, "output_width": session.get_outputs()[0].shape[-1]}
            return FusedModel.model_validate(record | shapes)
    except (ValueError, TypeError, AttributeError):
        raise FaceveilError(f"{path} has a damaged record.") from None
    head = Head.load(path)
    return HeadFile(
        width=head.width,
        output_width=head.output_width,
        record=head.record.strip_private_fields().copy_with(id=head.id),
    )


def _describe_array_file(path: Path, label_options: LabelOptions) -> TemplatesFile:
    templates = Templates.load(path, reading=label_options)
    return TemplatesFile(
        templates=len(templates),
        width=templates.width,
        people=None if templates.identity is None else len(Attribute.of(templates.identity).classes),
        columns=[*(name for name in TEXT_COLUMNS if getattr(templates, name) is not None), *templates.attributes],
        record=templates.record,
    )


def _describe_table(path: Path, label_options: LabelOptions) -> TemplatesFile:
    """Describe a table block by block, since it can be larger than the memory."""
    from faceveil.io.tables.readers import open_table  # pyarrow is slow to import.

    with translate_read_errors(path):
        table = open_table(path, label_options.vector_type)
        if not (shapes := [block.vectors.shape for block in table.iterate_blocks([])]):
            raise FaceveilError("There are no templates.")
        size = {"templates": sum(row_count for row_count, _ in shapes), "width": shapes[0][1], "people": None}
        return TemplatesFile.model_validate(size | {"columns": table.other_column_names, "record": table.record})


SCHEMA_TYPES: dict[str, type[Record]] = {
    "audit": Audit,
    "head": HeadRecord,
    "templates": Provenance,
    "comparison": MethodComparison,
}


def schema(of: str = "audit") -> Json:
    """Return the JSON schema of a result or of a file's record.

    Args:
        of: "audit" or "comparison" for a result of `audit`; "head" or "templates" for the record in such a file.

    Returns:
        The schema as a dictionary.

    Raises:
        FaceveilError: If `of` has another value.
    """
    if of not in SCHEMA_TYPES:
        raise FaceveilError(f"There is no schema of '{of}'. Choose from: {', '.join(SCHEMA_TYPES)}.")
    return {"$schema": GenerateJsonSchema.schema_dialect} | SCHEMA_TYPES[of].model_json_schema(mode="serialization")
