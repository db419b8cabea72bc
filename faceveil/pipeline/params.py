"""The schema of `params.yaml`, which is validated as a whole before any stage starts its work."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field
from ruamel.yaml import YAML, YAMLError

from faceveil.core.attributes import GENDER, normalize_column_name, parse_bin_edges
from faceveil.core.errors import FaceveilError
from faceveil.core.records import Settings
from faceveil.datasets.fairface import FAIRFACE
from faceveil.datasets.splits import Split
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.io.downloads import DOWNLOADS
from faceveil.io.genders import parse_gender_codes
from faceveil.io.labels import LabelOptions
from faceveil.methods import CUSTOM_METHOD_SUFFIX, METHODS, parse_options
from faceveil.methods.options import CustomMethodOptions, MethodOptions
from faceveil.methods.project_files import CUSTOM_METHODS_DIRECTORY

ANGULAR, UNPROTECTED, REZGUI = "angular", "unprotected", "rezgui"
# The options that `protocol: rezgui` overrides, by method.
REZGUI_OPTIONS: dict[str, dict[str, Any]] = {
    ANGULAR: {"add_mirror": True},
    "pe-miu": {"blocks": [16]},
    "multi-ive": {"most": 432},
}
# faceveil reads these keys of an entry of `own_methods`, and passes the others to the method's `fit`.
RESERVED_OPTIONS = ("hide", "select_by")
# Names become parts of paths and of shell commands.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]


class SyntheticDataset(Settings):
    """An entry of `drawings`: the size and seed of a dataset of synthetic faces."""

    people: int = Field(ge=1, le=100_000)
    photos_each: int = Field(ge=1, le=100)
    seed: int = Field(ge=0, le=999)  # The sample's backbone was trained on seed 1000.


class PhotoSource(LabelOptions):
    """An entry of `datasets`: photos, their labels, and the options for reading them."""

    photos: Path
    # The same path as `photos`, if the dataset contains its labels.
    labels: Path
    # True if identities are serial numbers, which do not identify a subject in another dataset.
    own_ids: bool = False


class TemplateSource(Settings):
    """An entry of `templates`: templates without photos, their labels, and the options for reading them."""

    file: Path
    labels: Path
    backbone: Name
    person_column: str | None = None
    attributes: list[str] = []
    group: str | None = None
    gender_codes: str | None = None
    join_on: str | None = None
    vector_type: str | None = None
    own_ids: bool = False


SourceType = TypeVar("SourceType", PhotoSource, TemplateSource)


class Params(Settings):
    """The content of `params.yaml`, with one field for each top-level key."""

    alpha: float = Field(ge=0)
    beta: float = Field(ge=0)
    methods: list[Name]
    every_method: list[Name] = []
    options: dict[Name, dict[str, Any]]
    own_methods: dict[Name, dict[str, Any] | None] = {}
    seeds: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = Field(default=[0], min_length=1)
    select_by: Literal["strongest", "paper"]
    protocol: Literal["faceveil", "rezgui"] = "faceveil"
    attributes: list[Annotated[str, AfterValidator(normalize_column_name)]] = Field(default=[GENDER], min_length=1)
    bands: dict[str, list[float]] = {}
    reference: list[Name] = []
    datasets: dict[Name, PhotoSource]
    templates: dict[Name, TemplateSource]
    train_on: list[str] = Field(min_length=1)
    split: Split
    backbones: dict[Name, Backbone | None] = Field(min_length=1)
    mirror: bool
    drawings: dict[Name, SyntheticDataset]
    downloads: list[str]
    scheduler: str | None
    paper: dict[Name, Annotated[float, Field(gt=0)]] = {}

    @property
    def sources(self) -> dict[str, PhotoSource | TemplateSource]:
        """The entries of `datasets` and `templates`, by name."""
        return {**self.datasets, **self.templates}

    @property
    def downloads_fairface(self) -> bool:
        """Whether `reference` names fairface, and no entry of `datasets` or `templates` has that name."""
        return FAIRFACE in self.reference and FAIRFACE not in self.sources

    def get_sources(self, backbone: str) -> dict[str, PhotoSource | TemplateSource]:
        """Return every entry of `datasets`, and the entries of `templates` that belong to `backbone`."""
        templates = {name: source for name, source in self.templates.items() if source.backbone == backbone}
        return {**self.datasets, **templates}

    def add_attributes(self, source: SourceType) -> SourceType:
        """Return a copy of `source` that also reads the columns of the top-level `attributes`."""
        further_attributes: list[str] = [name for name in self.attributes if name != GENDER]
        return source.model_copy(update={"attributes": [*source.attributes, *further_attributes]})

    def get_backbone(self, name: str) -> Backbone:
        """Return the entry `name` of `backbones`, which must have a model."""
        if (backbone := self.backbones[name]) is None:
            raise FaceveilError(f"Extracting templates from photos needs a model. Set 'backbones.{name}.model'.")
        return backbone

    def resolve_method(self, name: str, seed: int = 0) -> tuple[str, MethodOptions]:
        """Return the method that the entry `name` of `methods` runs, and its validated options.

        The method is `name` itself, the `method` key of its settings, or the file name of a custom method. `seed`, an
        entry of `seeds`, is added to the method's own seed.
        """
        is_custom = name in self.own_methods or self.options.get(name, {}).get("method") in list(self.own_methods)
        method, options = self._resolve_custom_method(name) if is_custom else self._resolve_built_in_method(name)
        return method, options.model_copy(update={"seed": options.seed + seed}) if seed else options

    def _resolve_custom_method(self, name: str) -> tuple[str, MethodOptions]:
        section = "own_methods" if name in self.own_methods else "options"
        settings = dict(getattr(self, section)[name] or {})
        stem = name if section == "own_methods" else settings.pop("method")
        file = CUSTOM_METHODS_DIRECTORY / f"{stem}{CUSTOM_METHOD_SUFFIX}"
        values = {"select_by": self.select_by, "file": file, "seed": settings.get("seed", 0)}
        values |= {key: settings.pop(key) for key in RESERVED_OPTIONS if key in settings}
        return file.name, CustomMethodOptions.parse(values | {"settings": settings}, f"{section}.{name}")

    def _resolve_built_in_method(self, name: str) -> tuple[str, MethodOptions]:
        values: dict[str, Any] = {"select_by": self.select_by}
        values |= self.options.get(name, {})
        if name == ANGULAR:
            if misplaced_keys := values.keys() & {"alpha", "beta"}:
                raise FaceveilError(f"Set '{min(misplaced_keys)}' at the top of params.yaml, not in options.angular.")
            values |= {"alpha": self.alpha, "beta": self.beta}
        method = values.pop("method", name)
        if self.protocol == REZGUI:
            values |= REZGUI_OPTIONS.get(method, {})
        return method, parse_options(method, values, f"options.{name}")

    def get_training_sets(self, backbone: str | None = None) -> dict[str, list[str]]:
        """Return the dataset names of each entry of `train_on`. `backbone` selects those that have its templates."""
        training_sets = {name: [dataset.strip() for dataset in name.split("+")] for name in self.train_on}
        return {
            name: datasets
            for name, datasets in training_sets.items()
            if not backbone or set(datasets) <= self.get_sources(backbone).keys()
        }


def read_yaml(file: Path) -> Any:
    """Return the content of a YAML file, or raise FaceveilError if its syntax is invalid."""
    try:
        return YAML(typ="safe").load(file)
    except YAMLError as error:
        raise FaceveilError(f"{file} is not valid YAML: {error}") from None


def load_params(file: Path = Path("params.yaml")) -> Params:
    """Read and validate the pipeline's parameters, and apply the overrides of `protocol`.

    Raises:
        FaceveilError: If a key is unknown, missing, invalid, or inconsistent with another key.
    """
    params = Params.parse(read_yaml(file))
    if params.protocol == REZGUI:
        # With no test split, a dataset is tested only by heads that were not trained on it.
        split = params.split.model_copy(update={"test": 0})
        params = params.model_copy(update={"split": split, "mirror": True, "select_by": "paper"})
    _validate_methods(params)
    _validate_sources(params)
    for backbone in params.backbones:
        _validate_training_sets(params, backbone)
    return params


def sanitize_name(text: str) -> str:
    """Return `text` as a valid name of a dataset or backbone, with underscores for other characters."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).lstrip("_-") or "unnamed"


def _validate_methods(params: Params) -> None:
    if not params.methods:
        raise FaceveilError("'methods' is empty. List every method to run, such as [veil, angular].")
    if len(set(params.seeds)) < len(params.seeds):
        raise FaceveilError(f"'seeds' repeats a value, which would understate the variance: {params.seeds}.")
    for name in params.own_methods.keys() & {UNPROTECTED, *METHODS, *params.options}:
        raise FaceveilError(
            f"'own_methods' names '{name}', which is a built-in name or an entry of 'options'. Choose a unique name."
        )
    # The options of methods that do not run are validated too.
    for name in (*params.methods, *params.own_methods, *params.options):
        options = params.resolve_method(name)[1]
        if name in params.methods and (unaudited := set(options.hide) - set(params.attributes)):
            raise FaceveilError(f"The method '{name}' hides '{min(unaudited)}'. Add that to 'attributes'.")


def _validate_sources(params: Params) -> None:
    parse_bin_edges(params.bands, params.attributes)
    training_datasets = {name for datasets in params.get_training_sets().values() for name in datasets}
    for name in set(params.reference) - params.sources.keys() - {FAIRFACE}:
        raise FaceveilError(f"'reference' names '{name}', which is in neither 'datasets' nor 'templates'.")
    for name in (name for name, entry in params.backbones.items() if params.downloads_fairface and entry is None):
        raise FaceveilError(f"'reference' names {FAIRFACE}, whose photos need a model. Set 'backbones.{name}.model'.")
    for name in training_datasets & set(params.reference):
        raise FaceveilError(f"'{name}' is in both 'train_on' and 'reference'. Auxiliary data needs other subjects.")
    for name in training_datasets - params.sources.keys():
        raise FaceveilError(f"'train_on' names '{name}', which is not in 'datasets': {', '.join(params.sources)}.")
    for name in set(params.downloads) - DOWNLOADS.keys():
        raise FaceveilError(f"'downloads' names '{name}'. Choose from: {', '.join(DOWNLOADS)}.")
    for source in params.sources.values():
        parse_gender_codes(source.gender_codes)
    for name, source in params.templates.items():
        if name in params.datasets:
            raise FaceveilError(f"'{name}' is in both 'templates' and 'datasets'. Rename one of the entries.")
        if source.backbone not in params.backbones:
            raise FaceveilError(f"'templates.{name}.backbone' is '{source.backbone}', which is not in 'backbones'.")


def _validate_training_sets(params: Params, backbone: str) -> None:
    if not (training_sets := params.get_training_sets(backbone)):
        raise FaceveilError(f"No entry of 'train_on' has templates of the backbone '{backbone}'.")
    for name, datasets in training_sets.items():
        if params.protocol == REZGUI and not params.get_sources(backbone).keys() - {*datasets, *params.reference}:
            raise FaceveilError(
                f"'protocol: rezgui' tests on another dataset than '{name}', and there is none. Add one."
            )
