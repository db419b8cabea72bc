"""The API of the stage scripts in `stages/`: parameters, cohorts, and the work of each stage.

Each name is imported on its first use, so that a stage loads only the libraries that it needs.
"""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from faceveil.core.lazy import export_lazily

if TYPE_CHECKING:
    from faceveil.io.files import write_atomically
    from faceveil.pipeline.cohorts import Cohorts
    from faceveil.pipeline.evaluation import evaluate_head, evaluate_unprotected, load_head, protect_datasets
    from faceveil.pipeline.method_config import warn_about_unlisted_methods, write_method_config
    from faceveil.pipeline.params import Params, load_params
    from faceveil.pipeline.photos import (
        align_dataset,
        download_source,
        extract_templates,
        generate_dataset,
        index_dataset,
        prepare_backbone_file,
    )
    from faceveil.pipeline.project import print_baseline_hint
    from faceveil.pipeline.reporting import (
        format_results,
        write_paper_figures,
        write_plots,
        write_report,
        write_results_table,
        write_summary,
    )
    from faceveil.pipeline.results import MethodEvaluation, PipelineResults, UnprotectedEvaluation, load_results
    from faceveil.pipeline.stage import run_stage
    from faceveil.pipeline.template_import import import_templates
    from faceveil.pipeline.training import get_seed_directories, train_head
    from faceveil.report.csv_files import write_csv
    from faceveil.report.rezgui.tables import compute_wilcoxon_p_value

_EXPORTS = {
    "faceveil.io.files": ["write_atomically"],
    "faceveil.pipeline.cohorts": ["Cohorts"],
    "faceveil.pipeline.evaluation": ["evaluate_head", "evaluate_unprotected", "load_head", "protect_datasets"],
    "faceveil.pipeline.method_config": ["warn_about_unlisted_methods", "write_method_config"],
    "faceveil.pipeline.params": ["Params", "load_params"],
    "faceveil.pipeline.photos": [
        "align_dataset",
        "download_source",
        "extract_templates",
        "generate_dataset",
        "index_dataset",
        "prepare_backbone_file",
    ],
    "faceveil.pipeline.project": ["print_baseline_hint"],
    "faceveil.pipeline.reporting": [
        "format_results",
        "write_paper_figures",
        "write_plots",
        "write_report",
        "write_results_table",
        "write_summary",
    ],
    "faceveil.pipeline.results": ["MethodEvaluation", "PipelineResults", "UnprotectedEvaluation", "load_results"],
    "faceveil.pipeline.stage": ["run_stage"],
    "faceveil.pipeline.template_import": ["import_templates"],
    "faceveil.pipeline.training": ["get_seed_directories", "train_head"],
    "faceveil.report.csv_files": ["write_csv"],
    "faceveil.report.rezgui.tables": ["compute_wilcoxon_p_value"],
}
__getattr__, __all__ = export_lazily(__name__, _EXPORTS)
