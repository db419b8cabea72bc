"""Stored templates, paired with their unprotected embeddings where those are available."""

from dataclasses import dataclass, replace

import numpy as np

from faceveil.core.arrays import take_rows
from faceveil.core.attributes import Attribute
from faceveil.core.templates import Templates
from faceveil.methods.head import Head


@dataclass(frozen=True)
class Store:
    """Templates as an attacker obtains them.

    Attributes:
        templates: The N stored templates, with their labels.
        unprotected: Shape (N, D). The same rows before protection, if they differ and are available.
    """

    templates: Templates
    unprotected: np.ndarray | None = None

    @classmethod
    def of(cls, templates: Templates, head: Head | None = None) -> "Store":
        """Return the store of `templates` after protection by `head`, or unchanged if `head` is None."""
        if head is None:
            return cls(templates)
        protected = head.protect(templates)
        if (views := templates.views) is not None:
            # Rezgui et al.'s classifiers are run on one protected view.
            protected = replace(protected, views=np.stack([head.transform(views[:, index]) for index in range(2)], 1))
        return cls(protected, templates.embeddings)

    def __len__(self) -> int:
        return len(self.templates)

    @property
    def least_protected(self) -> np.ndarray:
        """The unprotected embeddings if they are available, which identify subjects best, or else the stored ones."""
        return self.templates.embeddings if self.unprotected is None else self.unprotected

    def select(self, rows: np.ndarray) -> "Store":
        """Return the store of `rows`, which is a boolean mask or an array of indices."""
        if (templates := self.templates.select(rows)) is self.templates:
            return self
        return Store(
            templates, None if self.unprotected is None else take_rows(self.unprotected, np.arange(len(self))[rows])
        )

    def with_attribute(self, name: str, attribute: Attribute) -> "Store":
        """Set the attribute `name` to `attribute`, and return the rows for which it has a class."""
        templates = replace(self.templates, attributes=self.templates.attributes | {name: attribute})
        return replace(self, templates=templates).select(attribute.known)
