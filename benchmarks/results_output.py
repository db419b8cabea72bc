"""The output of `benchmarks.results`: Markdown tables for the results page, and a plot of leakage against EER."""

import base64
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes

from faceveil.attacks.protocol import ThreatModel
from faceveil.evaluation.results import Audit
from faceveil.evaluation.verification import format_fmr_key
from faceveil.io.files import write_atomically
from faceveil.metrics.results import PairProtocolResult, VerificationRates
from faceveil.report.figures import render_svg_figure
from faceveil.report.plots import draw_audited_heads

CellBuilder = Callable[[Audit], dict[str, str]]
FMRS = (1e-3, 1e-4)


def format_markdown_section(title: str, results: Sequence[Audit], official: Mapping[str, PairProtocolResult]) -> str:
    """Return a section with the leakage table and the accuracy table of `results`.

    `official` holds each backbone's unprotected result on LFW's official pairs.
    """
    if not results:
        return f"## {title}\n\nNothing has finished yet.\n"
    test_sets = [
        f"{audit.backbone_name}, {audit.templates:,} samples of {audit.people:,} subjects"
        for audit in results
        if not audit.method
    ]
    introduction = f"All results are in per cent. Tested: {'; '.join(test_sets)}."
    if official:
        scores = ", ".join(
            f"{_format_percent(pair_result.accuracy, 2)} with {name}" for name, pair_result in official.items()
        )
        introduction += f" Unprotected, the official pairs score {scores}."
    return (
        "\n\n".join(
            [
                f"## {title}",
                introduction,
                *(_format_table(results, build_cells) for build_cells in (_build_leakage_cells, _build_accuracy_cells)),
            ]
        )
        + "\n"
    )


def _build_leakage_cells(result: Audit) -> dict[str, str]:
    leakage = result.leakage
    assert leakage is not None
    return {
        "Strongest attacker (95 % interval)": "{} ({} to {})".format(
            *map(_format_percent, (leakage.strongest, *leakage.interval))
        ),
        "Store only": _format_percent(leakage.by_threat[ThreatModel.STORE_ONLY].strongest),
        "Held-out subjects": _format_percent(leakage.new.strongest if leakage.new else None),
        "Training subjects": _format_percent(leakage.fitted.strongest if leakage.fitted else None),
        "Extrapolated leakage": _format_percent(leakage.projected),
        "Rezgui et al.": _format_percent(leakage.paper),
        "EER": _format_percent(result.verification.eer, 2),
    }


def _build_accuracy_cells(result: Audit) -> dict[str, str]:
    cells = {"EER": _format_percent(result.verification.eer, 2)}
    cells |= {f"FNMR at FMR {100 * fmr:g} %": _format_percent(_get_fnmr(result.verification, fmr), 2) for fmr in FMRS}
    genders = result.fairness.classes
    cells |= {f"EER, {name}": _format_percent(rates.eer, 2) for name, rates in genders.items()}
    cells |= {f"FNMR, {name}": _format_percent(rates.fnmr, 2) for name, rates in genders.items()}
    cells |= {f"FMR, {name}": _format_percent(rates.fmr, 3) for name, rates in genders.items()}
    identification = result.identification
    # A slow comparator searches a smaller gallery, which raises its rank-1 rate.
    rank_1 = f"{_format_percent(identification.rank_1)} ({identification.gallery_size:,})" if identification else ""
    return cells | {
        "Rank-1 (gallery)": rank_1,
        "EER, protocol's pairs": _format_percent(result.protocol.eer if result.protocol else None, 2),
    }


def _get_fnmr(rates: VerificationRates, fmr: float) -> float | None:
    return None if (tmr := rates.tar_at_far[format_fmr_key(fmr)]) is None else 1 - tmr


def _format_table(results: Sequence[Audit], build_cells: CellBuilder) -> str:
    rows = [
        {"Backbone": str(audit.backbone_name), "Method": _format_method(audit)} | build_cells(audit)
        for audit in results
    ]
    lines = [rows[0], ["---", "---", *["--:"] * (len(rows[0]) - 2)], *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_method(result: Audit) -> str:
    strength = result.head.strength if result.head else {}
    return ", ".join([result.variant or "none", *(f"{name} {value}" for name, value in strength.items())])


def _format_percent(rate: float | None, decimals: int = 1) -> str:
    return "" if rate is None else f"{100 * rate:.{decimals}f}"


def write_tradeoff_plot(results: Sequence[Audit], output_file: Path) -> None:
    """Write an SVG plot of leakage against EER for the first backbone's heads.

    The plot has a white background, so that it is legible on a dark page.
    """
    backbone = results[0].backbone_name
    # With one test set, a label need not name it.
    heads = [audit.copy_with(tested_on=None) for audit in results if audit.backbone_name == backbone]

    def draw_plot(axes: Axes) -> None:
        draw_audited_heads(axes, heads)
        axes.set(title=f"LFW, {backbone}: lower left is better", xlabel="EER", ylabel="Leakage of gender")

    with write_atomically(output_file, private=False) as temporary_path:
        temporary_path.write_bytes(base64.b64decode(render_svg_figure(draw_plot).partition(",")[2]))
