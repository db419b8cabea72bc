"""Extract the templates of one dataset with one backbone."""

from pathlib import Path

from faceveil.pipeline import extract_templates, load_params, run_stage


def main(dataset: str, backbone: str) -> None:
    templates = extract_templates(
        load_params(),
        dataset,
        backbone,
        model_file=Path(f"data/backbones/{backbone}.onnx"),
        listing_file=Path(f"data/listings/{dataset}.json"),
        crops_file=Path(f"data/crops/{dataset}.h5"),
    )
    templates.save(f"data/templates/{backbone}/{dataset}.h5", force=True)


if __name__ == "__main__":
    run_stage(main)
