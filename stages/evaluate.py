"""Protect every dataset with one method's heads, and audit the protected templates."""

from pathlib import Path

from faceveil.pipeline import (
    Cohorts,
    MethodEvaluation,
    UnprotectedEvaluation,
    evaluate_head,
    get_seed_directories,
    load_head,
    load_params,
    protect_datasets,
    run_stage,
    write_atomically,
)


def main(backbone: str, method: str) -> None:
    cohorts = Cohorts(load_params(), Path("data/index"), Path(f"data/templates/{backbone}"))
    baseline = UnprotectedEvaluation.load(Path(f"metrics/evaluations/{backbone}/unprotected.json"))
    seed_directories = get_seed_directories(cohorts.params, method, Path(f"models/{backbone}/{method}"))
    results: list[list] = [[] for _ in seed_directories]
    with write_atomically(f"data/protected/{backbone}/{method}") as output_directory:
        for seed_index, model_directory in enumerate(seed_directories.values()):
            for training_set in cohorts.training_sets:
                head_file = model_directory / f"{training_set}.onnx"
                head = load_head(cohorts.params, method, head_file)
                if seed_index == 0:
                    for dataset, templates in protect_datasets(cohorts, head):
                        templates.save(output_directory / training_set / f"{dataset}.h5")
                results[seed_index] += evaluate_head(cohorts, training_set, head, head_file, baseline)
    evaluation = MethodEvaluation(results=results[0], replicates=results[1:])
    evaluation.save(Path(f"metrics/evaluations/{backbone}/{method}.json"))


if __name__ == "__main__":
    run_stage(main)
