"""How the files in this folder were made: by faceveil 0.1.0 (commit 0fdeede), from drawn faces.

    PYTHONPATH=CHECKOUT_OF_0fdeede python tests/released/make.py FOLDER

They stand for what users of that release hold, so they are never made again with later code.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from faceveil.alignment.crops import map_crops, read_found, write_crops
from faceveil.sample.dataset import write_sample
from faceveil.templates import concatenate
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import faceveil
from faceveil import graphs
from faceveil.datasets.index import read_dataset

WIDTH, POOL, SIDE = 48, 8, 112
# Outputs are kept for this many rows, and the heads have seen the people in them.
ROWS = 24
METHODS = {
    "veil": {"width": 128, "budget": 6},
    "angular": {"epochs": 4, "checkpoint_every": 2},
    "ive": {"step": 8, "most": 24},
    "multi-ive": {"most": 12, "checkpoint_every": 2, "locked": [0, 3]},
    "pe-miu": {"blocks": [8, 16]},
    "leace": {},
    "random-projection": {},
}


def write_backbone(photos, file):
    """Fisherfaces on pooled pixels, which take few weights. Gives some of the crops."""
    index, shots = read_dataset(photos)
    write_crops(shots, index.identity, True, container := photos.with_suffix(".h5"))
    crops = np.array(map_crops(container))[found := read_found(container)]
    blocks = (crops / 127.5 - 1).reshape(-1, SIDE // POOL, POOL, SIDE // POOL, POOL, 3)
    pooled = blocks.mean((2, 4)).transpose(0, 3, 1, 2).reshape(len(crops), -1)
    fisher = LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.05).fit(pooled, index.identity[found])
    matrix = fisher.scalings_[:, :WIDTH]
    text = f"""backbone (float[N,3,{SIDE},{SIDE}] crops) => (float[N,{WIDTH}] embeddings) {{
        pooled = AveragePool<kernel_shape=[{POOL},{POOL}], strides=[{POOL},{POOL}]>(crops)
        flat = Flatten(pooled)
        embeddings = Gemm(flat, matrix, offset)
    }}"""
    file.write_bytes(graphs.build(text, {"matrix": matrix, "offset": -pooled.mean(0) @ matrix}))
    return crops[:2]


def key_tree(value):
    """A result without its figures. A list stands for its first item."""
    if isinstance(value, dict):
        return {key: key_tree(item) for key, item in value.items()}
    return [key_tree(value[0])] if isinstance(value, list) and value and isinstance(value[0], dict) else None


def figures(result):
    return {
        "people": result["people"],
        "eer": result["verification"]["eer"],
        "paper": result["leakage"]["paper"],
        "strongest": result["leakage"]["strongest"],
    }


def make(folder, scratch):
    write_sample(fitting := scratch / "fitting", 200, 3, seed=21)
    write_sample(stored := scratch / "stored", 90, 3, seed=22)
    crops = write_backbone(fitting, backbone := folder / "backbone.onnx")
    for number, crop in enumerate(crops):
        (person := folder / "crops" / f"person{number}").mkdir(parents=True)
        Image.fromarray(crop).save(person / "1.png")
    Image.new("RGB", (160, 160), "grey").save(stored / "images/drawn22_0089/4.jpg")
    header, *rows = (stored / "labels.csv").read_text().split()
    rows = [f"{row},{('north', 'south')[number % 2]}" for number, row in enumerate(rows)]
    (stored / "labels.csv").write_text("\n".join([f"{header},site", *rows]))

    templates = faceveil.embed(stored, backbone, mirror=True, group="site")
    for suffix in (".h5", ".npz"):
        templates.save(folder / f"templates{suffix}")
    first = templates.select(slice(ROWS))
    training, outputs = concatenate([faceveil.embed(fitting, backbone, mirror=True), first]), {}
    for method, settings in METHODS.items():
        head = faceveil.fit(training, method, folder / f"{method}.onnx", **settings)
        outputs[method] = faceveil.protect(head, first).embeddings
    faceveil.protect(folder / "veil.onnx", first, folder / "protected-veil.npz")
    faceveil.protect(folder / "pe-miu.onnx", templates, folder / "protected-pe-miu.h5", keep_labels=True)
    faceveil.fuse(folder / "veil.onnx", backbone, folder / "fused.onnx")
    for name in ("backbone", "fused"):
        outputs[name] = faceveil.embed(folder / "crops", folder / f"{name}.onnx", aligned=True, float32=True).embeddings
    np.savez(folder / "outputs.npz", **outputs)

    audits = {
        "plain": faceveil.audit(folder / "templates.h5"),
        "veil": faceveil.audit(folder / "templates.h5", folder / "veil.onnx"),
        "pe-miu": faceveil.audit(folder / "protected-pe-miu.h5"),
    }
    kept = {name: {"figures": figures(result), "keys": key_tree(result)} for name, result in audits.items()}
    (folder / "audits.json").write_text(json.dumps(kept) + "\n")
    assert json.loads(onnx.load(folder / "veil.onnx").metadata_props[0].value)["layout"]["folded"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
