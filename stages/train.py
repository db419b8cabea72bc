"""Train one method's head on each training set of one backbone, with each seed."""

from pathlib import Path

from faceveil.pipeline import Cohorts, get_seed_directories, load_params, run_stage, train_head, write_atomically


def main(backbone: str, method: str) -> None:
    cohorts = Cohorts(load_params(), Path("data/index"), Path(f"data/templates/{backbone}"))
    with write_atomically(f"models/{backbone}/{method}") as output_directory:
        for seed, directory in get_seed_directories(cohorts.params, method, output_directory).items():
            for training_set in cohorts.training_sets:
                train_head(cohorts, training_set, method, seed).save(directory / f"{training_set}.onnx")


if __name__ == "__main__":
    run_stage(main)
