"""Generate the fixtures in this directory with commit 5b99875, from the synthetic faces of the parent directory.

    PYTHONPATH=CHECKOUT_OF_5b99875 python tests/released/5b99875/make.py OUTPUT_DIRECTORY

The fixtures represent the files that users of that commit have stored, so later code must not regenerate them. The key
in `veil.onnx` protects synthetic templates only.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import faceveil

INPUT_DIRECTORY = Path(__file__).resolve().parent.parent
ROW_COUNT = 24


def write_fixtures(output_directory):
    """Write templates, two heads, a protected store in each binary format, a fused model and the expected outputs."""
    training = faceveil.Templates.load(INPUT_DIRECTORY / "templates.h5")
    stored = replace(training.select(slice(ROW_COUNT)), age=np.repeat(np.arange(20, 60, 5), 3))
    for suffix in (".h5", ".npz"):
        stored.save(output_directory / f"templates{suffix}")

    outputs = {}
    for method, settings in {"veil": {"width": 128, "budget": 6}, "leace": {}}.items():
        head = faceveil.fit(training, method, output_directory / f"{method}.onnx", **settings)
        outputs[method] = faceveil.protect(head, stored).embeddings
    head_path = output_directory / "veil.onnx"
    assert faceveil.Head.load(head_path).record.key
    for suffix in (".h5", ".npz", ".parquet"):
        faceveil.protect(head_path, stored, output_directory / f"protected-veil{suffix}", keep_labels=True)

    faceveil.fuse(head_path, INPUT_DIRECTORY / "backbone.onnx", fused_path := output_directory / "fused.onnx")
    outputs["fused"] = faceveil.embed(INPUT_DIRECTORY / "crops", fused_path, aligned=True, float32=True).embeddings
    np.savez(output_directory / "outputs.npz", **outputs)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
