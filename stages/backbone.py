"""Validate one entry of `backbones`, and export it as an ONNX file."""

from pathlib import Path

from faceveil.pipeline import load_params, prepare_backbone_file, run_stage


def main(name: str) -> None:
    prepare_backbone_file(load_params(), name, Path(f"data/backbones/{name}.onnx"))


if __name__ == "__main__":
    run_stage(main)
