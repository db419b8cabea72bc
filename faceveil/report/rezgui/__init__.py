"""The tables and figures of Rezgui et al. 2024, from the pipeline's evaluations."""

from collections.abc import Sequence
from pathlib import Path

from faceveil.core.errors import FaceveilError
from faceveil.evaluation.results import Audit
from faceveil.report.panels import write_numbered_outputs
from faceveil.report.rezgui.figures import list_figures
from faceveil.report.rezgui.results import RezguiResults
from faceveil.report.rezgui.tables import list_tables


def write_rezgui_outputs(audits: Sequence[Audit], output_directory: Path, column_mm: float) -> None:
    """Write the paper's Tables 1 to 3 and Figures 2 and 5 to 7 to `output_directory`.

    Args:
        audits: One pipeline result for each backbone, method, training set and test set.
        output_directory: It is created if it does not exist.
        column_mm: The width of a text column in millimetres.

    Raises:
        FaceveilError: If no result has the paper's two metrics.
    """
    if not (results := RezguiResults.from_audits(audits)).audits:
        raise FaceveilError(
            "The tables of Rezgui et al. need a test set with female and male labels and with verification pairs. "
            "List 'gender' in 'attributes', and test on a dataset that has several samples of each subject."
        )
    is_synthetic = any(audit.drawn for audit in audits)
    write_numbered_outputs(list_tables(results), list_figures(results), output_directory, column_mm, is_synthetic)
