"""Writing the balance study's HTML report and CSV table, together with the paper's tables and figures."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from faceveil.balance.paper import write_albiero_outputs
from faceveil.balance.results import (
    QUICK_MODE_NOTE,
    Estimate,
    ResultCell,
    ResultGrid,
    build_csv_rows,
    build_result_grid,
    estimate_gender_specific_tmr,
)
from faceveil.balance.splits import BalanceSplits
from faceveil.balance.subsets import BALANCED, CONTROL, FULL
from faceveil.core.records import Json
from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.datasets.splits import TEST
from faceveil.extraction.alignment.crop_files import map_crops
from faceveil.io.files import read_json, write_atomically
from faceveil.io.genders import FEMALE, GENDERS, MALE
from faceveil.report.csv_files import write_csv
from faceveil.report.formatting import format_percent
from faceveil.report.page import render_template
from faceveil.report.plots import render_histograms
from faceveil.report.tables import Table

# The mean face of fewer subjects than the minimum could reveal one of them.
MIN_AVERAGED_SUBJECT_COUNT, MAX_AVERAGED_SUBJECT_COUNT = 20, 2000
CellsByLoss = dict[str, dict[str, ResultCell]]


def write_balance_report(
    splits: BalanceSplits,
    subsets_directory: Path,
    evaluations_directory: Path,
    table_file: Path,
    report_file: Path,
    paper_directory: Path,
) -> None:
    """Write the evaluations `TRAIN_SET-LOSS.json` as a CSV table, an HTML report and the paper's tables and figures."""
    params, plan = splits.params, read_json(subsets_directory / "plan.json")
    files = [evaluations_directory / f"{name}-{loss}.json" for name in params.train_sets for loss in params.losses]
    grid = build_result_grid([read_json(file) for file in files])
    write_csv(build_csv_rows(grid, plan, params), table_file)
    _write_html_report(grid, plan, splits, report_file)
    with write_atomically(paper_directory) as directory:
        write_albiero_outputs(grid, plan, params, directory)
    notes = QUICK_MODE_NOTE * (params.network == "head"), SYNTHETIC_DATA_NOTE * plan["drawn"]
    print(f"The results are {table_file}, {report_file} and {paper_directory}.", *notes)


def _write_html_report(grid: ResultGrid, plan: Json, splits: BalanceSplits, output_file: Path) -> None:
    sections = [
        {
            "title": f"Trained on {train_set}, tested on {test_set}",
            "tmrs": _build_tmr_table(cells_by_loss),
            "differences": _build_difference_table(cells_by_loss),
            "clusters": _build_cluster_table(cells_by_loss),
            "distributions": _render_distributions(cells_by_loss),
        }
        for (train_set, test_set), cells_by_loss in grid.items()
    ]
    size_tables = {
        f"{name} (labels: {description['labels']})": [["Subset", "Men", "Women", "Samples of men", "Samples of women"]]
        + [[subset, *(f"{count:,}" for count in counts.values())] for subset, counts in description["subsets"].items()]
        for name, description in plan["train_sets"].items()
    }
    render_template(
        Path(__file__).with_name("balance.html"),
        output_file,
        plan["drawn"],
        params=splits.params,
        quick_note=QUICK_MODE_NOTE if splits.params.network == "head" else "",
        sections=sections,
        sizes=size_tables,
        faces={name: _render_mean_faces(splits, name) for name in splits.params.test_sets},
    )


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    mean, half_width = estimate.mean, estimate.half_width
    return "no result" if mean is None or half_width is None else f"{100 * mean:{sign}.1f} ± {100 * half_width:.1f}"


def _build_tmr_table(cells_by_loss: CellsByLoss) -> Table:
    table = [["TMR, %", *next(iter(cells_by_loss.values()))]]
    for loss, cells in cells_by_loss.items():
        table += [
            [f"{loss}, {gender}", *(_format_estimate(cell.estimate_tmr(gender)) for cell in cells.values())]
            for gender in (MALE, FEMALE)
        ]
        table.append([f"{loss}, mean", *(_format_estimate(cell.mean_tmr) for cell in cells.values())])
        diverged_counts = [sum(run["status"].startswith("diverged") for run in cell.runs) for cell in cells.values()]
        table += [[f"{loss}, diverged", *map(str, diverged_counts)]] if any(diverged_counts) else []
    return table


def _build_difference_table(cells_by_loss: CellsByLoss) -> Table:
    def compute_differences(cells: dict[str, ResultCell]) -> dict[str, Estimate]:
        gender_specific_tmr = estimate_gender_specific_tmr(cells)
        return {
            "Men minus women, trained on Full": cells[FULL].estimate_tmr(MALE) - cells[FULL].estimate_tmr(FEMALE),
            "Men minus women, trained on Balanced": cells[BALANCED].estimate_tmr(MALE)
            - cells[BALANCED].estimate_tmr(FEMALE),
            "Balanced minus Full, for men": cells[BALANCED].estimate_tmr(MALE) - cells[FULL].estimate_tmr(MALE),
            "Balanced minus Full, for women": cells[BALANCED].estimate_tmr(FEMALE) - cells[FULL].estimate_tmr(FEMALE),
            "M100 minus F100, for men": cells["M100"].estimate_tmr(MALE) - cells["F100"].estimate_tmr(MALE),
            "F100 minus M100, for women": cells["F100"].estimate_tmr(FEMALE) - cells["M100"].estimate_tmr(FEMALE),
            "Two gender-specific matchers minus Balanced": gender_specific_tmr - cells[BALANCED].mean_tmr,
        } | ({"Full minus Small": cells[FULL].mean_tmr - cells[CONTROL].mean_tmr} if CONTROL in cells else {})

    differences_by_loss = [compute_differences(cells) for cells in cells_by_loss.values()]
    rows = (
        [
            name,
            *(
                f"{_format_estimate(differences[name], '+')}, {differences[name].verdict}"
                for differences in differences_by_loss
            ),
        ]
        for name in differences_by_loss[0]
    )
    return [["TMR difference, percentage points", *cells_by_loss], *rows]


def _build_cluster_table(cells_by_loss: CellsByLoss) -> Table:
    rows = [
        [loss, *(format_percent(cell.first_results.get("clusters")) for cell in cells.values())]
        for loss, cells in cells_by_loss.items()
    ]
    return [["Agreement of two clusters with gender", *next(iter(cells_by_loss.values()))], *rows]


def _render_distributions(cells_by_loss: CellsByLoss) -> str:
    return render_histograms(
        {
            f"{loss}, Balanced": {gender: cells[BALANCED].get_histogram(gender) for gender in GENDERS}
            for loss, cells in cells_by_loss.items()
        }
    )


def _render_mean_faces(splits: BalanceSplits, dataset: str) -> dict[str, str]:
    """Return the mean test face of each gender, from one sample per subject, as PNG data URLs by caption."""
    index, rows, faces = splits.indexes[dataset], splits.select_rows(dataset, TEST), {}
    first_rows = rows[np.unique(index.identity[rows], return_index=True)[1]]
    for gender in GENDERS:
        if (
            len(gender_rows := first_rows[index.gender[first_rows] == gender][:MAX_AVERAGED_SUBJECT_COUNT])
            >= MIN_AVERAGED_SUBJECT_COUNT
        ):
            mean = map_crops(splits.get_crop_file(dataset))[gender_rows].mean(axis=0)
            Image.fromarray(mean.round().astype(np.uint8)).save(content := io.BytesIO(), "PNG")
            faces[f"{gender}, {len(gender_rows):,} subjects"] = (
                "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
            )
    return faces
