"""`faceveil.HeadTransformer`: a head as a scikit-learn transformer."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from faceveil.api.fit import fit as fit_head
from faceveil.core.attributes import GENDER, IDENTITY
from faceveil.core.errors import FaceveilError
from faceveil.core.templates import Templates
from faceveil.io.genders import GENDERS
from faceveil.methods import DEFAULT_METHOD

# The name under which the head's record lists a `y` that is not known to be gender.
GENERIC_ATTRIBUTE = "target"


class HeadTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that hides the attribute `y` in templates.

    Args:
        method: The name of a built-in method.
        **settings: Keywords of `faceveil.fit` and options of the method, such as `key=False` or `budget=3`. Each is a
            parameter for `get_params`, `set_params` and `clone`.

    Attributes:
        head_: The fitted `Head`. Its record has the thresholds and the held-out metrics.
    """

    # With metadata routing enabled, `groups` reaches `fit` without a call of `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(self, method: str = DEFAULT_METHOD, **settings: Any) -> None:
        self.method, self._settings = method, settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return `method` and the settings."""
        return {"method": self.method, **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Replace `method` or any settings. They are validated by `fit`."""
        self.method = params.pop("method", self.method)
        self._settings = self._settings | params
        return self

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit a head, as `faceveil.fit` does.

        Args:
            X: Shape (N, D). The unprotected templates.
            y: Shape (N,). Each row's class of the attribute to hide.
            groups: Shape (N,). Each row's subject. Without it, each row must be of a different subject.

        Raises:
            FaceveilError: If `faceveil.fit` refuses the data or a setting.
        """
        embeddings, labels = validate_data(self, X, y, dtype=np.float32)
        settings = dict(self._settings)
        if "hide" not in settings:
            settings["hide"], labels = self._name_classes(labels)
        if not isinstance(attribute := settings["hide"], str) or "," in attribute:
            raise FaceveilError(f"`hide` must be the name of the one attribute in y, and is {attribute!r}.")
        columns = {attribute: labels} | ({} if groups is None else {IDENTITY: groups})
        self.head_ = fit_head(embeddings, self.method, labels=columns, **settings)
        self._n_features_out = self.head_.output_width
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the protected float32 templates (N, E) of `X` (N, D)."""
        check_is_fitted(self)
        return self.head_.protect(Templates(validate_data(self, X, reset=False, dtype=np.float32))).embeddings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _name_classes(self, labels: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the attribute's name, and `labels` as text that is neither parsed as a gender code nor binned."""
        classes, codes = np.unique(labels, return_inverse=True)
        if "gender_codes" in self._settings or set(classes.tolist()) & set(GENDERS):
            return GENDER, labels
        if self.method == "angular" and len(classes) == len(GENDERS):
            # The angular loss is defined for gender only, and is symmetric in the two classes.
            return GENDER, np.array(GENDERS)[codes]
        return GENERIC_ATTRIBUTE, np.array([f"class {name}" for name in classes])[codes]
