"""Write the figures and tables of one entry of `paper`."""

from pathlib import Path

from faceveil.pipeline import load_params, load_results, run_stage, write_paper_figures


def main(name: str) -> None:
    params, output_directory = load_params(), Path(f"metrics/paper/{name}")
    results = load_results(params, Path("metrics/evaluations"))
    write_paper_figures(results, output_directory, column_mm=params.paper[name], protocol=params.protocol)
    print(f"The figures and tables are in {output_directory}.")


if __name__ == "__main__":
    run_stage(main)
