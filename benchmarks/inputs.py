"""Preparation of the benchmarks' inputs from LFW and two backbones."""

import shutil
from pathlib import Path

import numpy as np

PHOTO_COUNT, LARGE_PHOTO_COUNT = 4000, 16


def prepare_inputs(directory: Path, lfw: Path, backbones: Path, fraction: float) -> None:
    """Write the inputs of all jobs to `directory`, at `fraction` of each job's full size."""
    import torch
    from PIL import Image

    import faceveil
    from faceveil.datasets.index import read_dataset
    from faceveil.datasets.splits import Split
    from faceveil.extraction.alignment.crop_files import map_crops, write_crops
    from faceveil.extraction.backbones.checkpoints import export_backbone
    from faceveil.extraction.backbones.networks import IRESNET_DEPTHS, build_iresnet
    from faceveil.io.label_table import LFW_LABEL_FILES

    subject_directories = sorted((lfw / "images").iterdir())
    for subject_directory in subject_directories[:: round(1 / fraction)]:
        (directory / "lfw").mkdir(exist_ok=True, parents=True)
        shutil.copytree(subject_directory, directory / "lfw" / subject_directory.name)
    files = sorted(directory.glob("lfw/*/*.jpg"))
    for file in files[: int(PHOTO_COUNT * fraction)]:
        (directory / "photos" / file.parent.name).mkdir(exist_ok=True, parents=True)
        shutil.copy(file, directory / "photos" / file.parent.name)
    (directory / "large" / "all").mkdir(parents=True)
    for file in files[: max(2, int(LARGE_PHOTO_COUNT * fraction))]:
        enlarged = np.asarray(Image.open(file).resize((4000, 4000)))[500:3500]
        noise = np.random.default_rng(0).integers(0, 6, enlarged.shape, np.uint8)
        Image.fromarray(np.minimum(enlarged, 249) + noise).save(directory / "large" / "all" / file.name, quality=90)
    for name in ("mobilefacenet", "edgeface"):
        shutil.copy(backbones / f"{name}.onnx", directory)
    torch.manual_seed(0)
    export_backbone(build_iresnet(IRESNET_DEPTHS["iresnet50"]), directory / "iresnet50.onnx")
    (directory / "labels").mkdir()
    for name in LFW_LABEL_FILES:
        shutil.copy(lfw / name, directory / "labels")
    index, photo_files = read_dataset(directory / "photos")
    write_crops(photo_files, index.identity, False, directory / "crops.h5")
    np.save(directory / "crops.npy", map_crops(directory / "crops.h5"))
    templates = faceveil.embed(directory / "lfw", directory / "mobilefacenet.onnx", lfw)
    templates = templates.select(templates.attributes["gender"].known)
    split_names = Split().assign(templates.column("identity").tolist())
    for name, mask in (("all", split_names != ""), ("train", split_names != "test"), ("test", split_names == "test")):
        templates.select(mask).save(directory / f"{name}.npz")
    np.savez(directory / "parts.npz", validation=split_names[split_names != "test"] == "validation")
