"""Write each method's resolved options to a file of its own, on which its train and evaluate stages depend."""

from faceveil.pipeline import load_params, run_stage, warn_about_unlisted_methods, write_atomically, write_method_config

# `dvc exp show` fails if a parameter and a dependency have the same name, as `methods` and the directory methods/ do.
# dvc.yaml tracks this variable as a second parameter of that name, so that DVC prefixes both with their file names.
methods = "methods/"


def main() -> None:
    params = load_params()
    warn_about_unlisted_methods(params)
    with write_atomically("data/methods") as output_directory:
        for method in params.methods:
            write_method_config(params, method, output_directory / f"{method}.json")


if __name__ == "__main__":
    run_stage(main)
