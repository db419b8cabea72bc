"""The arguments and help texts of each command. `add` is the `add_argument` method of the command's parser."""

from collections.abc import Callable

AddArgument = Callable[..., object]

PHOTOS_HELP = "a directory with one subdirectory per subject, a known dataset, a manifest or a pack"
BACKBONE_HELP = "an ONNX file, a checkpoint, drawn, or a download: arcface-r50, arcface-mbf, auraface or facenet"
BIN_EDGES_HELP = "the bin edges of a numeric attribute, such as age=30,50; may be repeated"
GROUP_HELP = "a label column, such as race, by which to break down accuracy"
AUXILIARY_BACKBONE_HELP = "the backbone of the templates, with which fairface is embedded"
KEY_OVERWRITE_HELP = "replace an output that holds a key"


def add_init_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil init`."""
    add("directory", metavar="DIRECTORY", help="a new or empty directory")
    add("--study", metavar="NAME", help="sample (the default), or lfw, which downloads the inputs that are not given")
    add("--photos", action="append", metavar="PHOTOS", help=PHOTOS_HELP)
    add("--templates", action="append", metavar="TEMPLATES", help="instead of photos and a backbone; may be repeated")
    add("--backbone", action="append", metavar="NAME|FILE", help=f"{BACKBONE_HELP}; may be repeated")
    add_label_arguments(add)
    add_vector_type_argument(add)
    add_dataset_arguments(add)


def add_embed_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil embed`."""
    add("photos", metavar="PHOTOS", help=PHOTOS_HELP)
    add("--backbone", required=True, metavar="NAME|FILE", help=BACKBONE_HELP)
    add_label_arguments(add)
    add_dataset_arguments(add)
    add("--mirror", action="store_true", help="average the embeddings of each crop and its horizontal flip")
    add_preprocessing_arguments(add)
    add("--float32", action="store_true", help="disable reduced-precision inference")
    add("--no-cache", dest="cache", action="store_false", help="neither read nor write cached templates")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add("--keep-labels", action="store_true", help="with a fused model, also write path, identity and gender")
    add("--force", action="store_true", help="replace an output that holds protected templates")
    add("-o", "--output", required=True, metavar="TEMPLATES", help="the .h5 or .npz file to write")


def add_download_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil download`."""
    add("name", metavar="NAME", help="the dataset: fairface")
    add("-o", "--output", required=True, metavar="DIRECTORY", help="a new directory for the photos and their manifest")


def add_fit_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil fit`."""
    add("templates", metavar="TEMPLATES", help="the unprotected templates to train on")
    add(
        "--method",
        metavar="NAME",
        help="veil (the default), angular, ive, multi-ive, pe-miu, leace or random-projection",
    )
    add_label_arguments(add)
    add_vector_type_argument(add)
    add(
        "--reference",
        action="append",
        metavar="TEMPLATES|fairface",
        help="auxiliary data: other subjects' labelled templates, or fairface; may be repeated",
    )
    add("--backbone", metavar="NAME|FILE", help=AUXILIARY_BACKBONE_HELP)
    add("--allow-leakage", action="store_true", help="write a veil head even if its measured leakage is above 85 %%")
    add("--hide", metavar="NAMES", help="the attributes to hide, such as gender,age,ethnicity; gender by default")
    add("--bands", action="append", metavar="NAME=EDGES", help=BIN_EDGES_HELP)
    add("--no-key", action="store_false", dest="key", help="omit the secret key, so that anyone can rebuild the head")
    add(
        "-S",
        "--set",
        action="append",
        dest="settings",
        metavar="KEY=VALUE",
        help="an option of the method, such as budget=3; may be repeated",
    )
    add("-o", "--output", required=True, metavar="HEAD.onnx", help="the head to write")
    add("--force", action="store_true", help=KEY_OVERWRITE_HELP)


def add_protect_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil protect`."""
    add("head", metavar="HEAD.onnx", help="the head to apply")
    add("templates", metavar="TEMPLATES", help="the templates to protect")
    add("--keep-column", action="append", dest="keep_columns", metavar="NAME", help="copy this column, such as an id")
    add("--aggregate", action="store_true", help="write one averaged template for each subject")
    add("--keep-labels", action="store_true", help="also write path, identity and gender, all of which reveal gender")
    add_subject_column_argument(add)
    add_vector_type_argument(add)
    add(
        "--from",
        dest="moved_from",
        metavar="OLD.onnx",
        help="renew the key of templates that this head protected, and keep all columns",
    )
    add(
        "--assume-key",
        action="store_true",
        help="assert that --from has the templates' key, if that cannot be verified",
    )
    add(
        "-o", "--output", required=True, metavar="TEMPLATES", help="the .h5, .npz, .csv, .tsv or .parquet file to write"
    )
    add("--force", action="store_true", help="replace an output that holds, or may hold, protected templates")


def add_rekey_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil rekey`."""
    add("head", metavar="OLD.onnx", help="the head with the current key")
    add("-o", "--output", required=True, metavar="NEW.onnx", help="the head to write")
    add("--force", action="store_true", help=KEY_OVERWRITE_HELP)


def add_fuse_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil fuse`."""
    add("head", metavar="HEAD.onnx", help="the head, whose recorded preprocessing overrides the defaults below")
    add("--backbone", required=True, metavar="NAME|FILE", help=BACKBONE_HELP)
    add_preprocessing_arguments(add)
    add("-o", "--output", required=True, metavar="MODEL.onnx", help="the fused model to write")
    add("--force", action="store_true", help=KEY_OVERWRITE_HELP)


def add_audit_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil audit`."""
    add("templates", metavar="TEMPLATES", help="the templates to audit; unprotected with --head or --protected")
    add("--head", action="append", metavar="HEAD.onnx", help="measure before and after this head; may be repeated")
    add(
        "--protected",
        action="append",
        metavar="FILE",
        help="the same templates, protected by another program; may be repeated",
    )
    add_label_arguments(add)
    add_vector_type_argument(add)
    add(
        "--attribute",
        action="append",
        dest="attributes",
        metavar="COLUMN",
        help="also measure the leakage of this attribute; may be repeated",
    )
    add("--bands", action="append", metavar="NAME=EDGES", help=BIN_EDGES_HELP)
    add("--group", metavar="COLUMN", help=GROUP_HELP)
    add(
        "--attacker-data",
        action="append",
        metavar="TEMPLATES|fairface",
        help="auxiliary data for the attackers: other subjects' labelled templates, or fairface; may be repeated",
    )
    add("--backbone", metavar="NAME|FILE", help=AUXILIARY_BACKBONE_HELP)
    add("--fpir", type=float, metavar="RATE", help="the FPIR of the identification threshold; 0.01 by default")
    add("--gallery-size", type=int, metavar="N", help="report the identification threshold for N enrolled subjects")
    add("--json", action="store_true", dest="as_json", help="print all metrics as one JSON object")
    add("-o", "--report", metavar="PAGE.html", help="write the HTML report")
    add("--paper", metavar="DIRECTORY", help="write figures as PDF and SVG, and tables as LaTeX and CSV")
    add("--column-mm", type=float, metavar="WIDTH", help="the width of those figures in millimetres; 89 by default")
    add("--suspects", metavar="FILE.csv", help="write the pairs that suggest label errors, with identities and paths")
    add("--names", action="store_true", help="include those identities and paths in the report and the JSON")
    add(
        "--max-leakage",
        type=float,
        metavar="X",
        help="exit with 1 unless the audit excludes a balanced accuracy above X after protection",
    )
    add("--force", action="store_true", help="replace a --suspects file that may hold protected templates")


def add_inspect_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil inspect`."""
    add("file", metavar="FILE", help="a head, a fused model or a templates file")
    add_vector_type_argument(add)
    add("--json", action="store_true", dest="as_json", help="print the description as one JSON object")


def add_schema_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil schema`."""
    add("of", nargs="?", metavar="KIND", help="audit (the default), comparison, head or templates")


def add_cache_arguments(add: AddArgument) -> None:
    """Declare the arguments of `faceveil cache`."""
    add("--clear", action="store_true", help="delete the cached face crops and templates")


def add_label_arguments(add: AddArgument) -> None:
    add(
        "--labels",
        action="append",
        metavar="FILE",
        help="a table of identities and attributes, a list of one gender's photos, or a directory of such files",
    )
    add("--gender-codes", metavar="CODES", help="the meaning of numeric gender codes, such as 0=male,1=female")
    add("--join-on", metavar="COLUMN[=LABEL_COLUMN]", help="the key on which to join the labels, if it is ambiguous")
    add_subject_column_argument(add)


def add_subject_column_argument(add: AddArgument) -> None:
    add("--person-column", metavar="NAME", help="the column that identifies the subject, if that is ambiguous")


def add_vector_type_argument(add: AddArgument) -> None:
    add(
        "--vector-type",
        metavar="TYPE",
        help="the element type of vectors stored as raw bytes: float16, bfloat16, float32, float64, int8 or uint8",
    )


def add_dataset_arguments(add: AddArgument) -> None:
    add("--group", metavar="COLUMN", help=GROUP_HELP)
    add("--attribute", action="append", dest="attributes", metavar="COLUMN", help="a further label column to keep")
    add("--aligned", action="store_true", help="the photos are aligned face crops already")
    add("--people-each", type=int, metavar="N", help="select N subjects of each gender")
    add("--photos-each", type=int, metavar="N", help="select at most N samples of each subject")


def add_preprocessing_arguments(add: AddArgument) -> None:
    add("--channels", help="the channel order: rgb (the default) or bgr")
    add("--mean", type=float, help="the mean that is subtracted from each pixel; 127.5 by default")
    add("--deviation", type=float, help="the standard deviation by which each pixel is then divided; 127.5 by default")
    add("--crop", help="the alignment: five-point (the default) or box")
    add("--embedding-output", metavar="NAME", help="the model output that is the embedding, if that is ambiguous")
