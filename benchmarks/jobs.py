"""The timed jobs. Each side runs in its own process, in the input directory, with an empty cache.

A side is either a shell command, which is timed whole, or a `prepare_` function, which does the imports and
returns the work to time.
"""

import importlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import (
    align_photos,
    compare_pe_miu,
    eliminate_features,
    embed_crops,
    evaluate_all_pairs,
    run_classifiers,
    train_angular_head,
)

Work = Callable[[], object]
MODEL = "mobilefacenet.onnx"


@dataclass(frozen=True)
class Job:
    """A task with two sides: faceveil's implementation (`ours`) and the peer's."""

    ours: str | Callable[[], Work]
    peer: str | Callable[[], Work]
    # An untimed command that undoes our side's last run. Outputs are removed here, since a baseline may lack --force.
    reset: str = ""
    # Whether the job is also timed on the baseline checkout.
    has_baseline: bool = False


def load_arrays(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the embeddings (N, D), subject indices (N,) and a mask of female subjects (N,) from NAME.npz."""
    file = np.load(f"{name}.npz")
    return file["embeddings"], np.unique(file["identity"], return_inverse=True)[1], file["gender"] == "female"


def wrap_peer(function: Callable[..., object], *modules: str) -> Callable[[], Work]:
    """Return a side that imports `modules` before the timing starts, and whose work is `function`."""
    return lambda: (list(map(importlib.import_module, modules)), function)[1]


def list_photos(directory: str) -> list[Path]:
    return sorted(Path(directory).glob("*/*.jpg"))


def prepare_alignment(directory: str) -> Work:
    from faceveil.datasets.index import read_dataset
    from faceveil.extraction.alignment.crop_files import write_crops

    index, photo_files = read_dataset(Path(directory))
    return lambda: write_crops(photo_files, index.identity, False, Path("out-crops.h5"))


def load_crops(model: str) -> np.ndarray:
    crops = np.load("crops.npy")
    return crops[: len(crops) // (10 if model == "iresnet50" else 1)]


def prepare_embedding(model: str) -> Work:
    from faceveil.core.parallel import map_shards
    from faceveil.extraction.backbones.backbone import Backbone
    from faceveil.extraction.backbones.engine_selection import select_engine

    backbone, crops = Backbone(model=Path(f"{model}.onnx")), load_crops(model)
    embed_shard = partial(backbone.embed, engine=select_engine(backbone))
    return lambda: list(map_shards(embed_shard, crops, "Embedding", max_threaded_item_count=len(crops)))


def prepare_fitting(method: str, **settings: object) -> Work:
    from faceveil import Templates
    from faceveil.methods import fit_candidates, parse_options

    train = Templates.load("train.npz")
    # The method's module is imported before the timing starts.
    importlib.import_module("faceveil.methods." + ("angular.training" if method == "angular" else "baselines.ive"))
    return lambda: list(fit_candidates(method, train, parse_options(method, settings)))


def prepare_classifiers() -> Work:
    from faceveil import Templates
    from faceveil.attacks.rezgui_protocol import run_rezgui_classifiers

    return lambda: run_rezgui_classifiers(Templates.load("test.npz"))


def prepare_audit() -> Work:
    from faceveil import audit

    return lambda: audit("test.npz")


def prepare_all_pairs() -> Work:
    from faceveil.metrics.comparators import CosineComparator
    from faceveil.metrics.scores import compare_all_pairs
    from faceveil.metrics.verification import compute_eer_and_threshold, compute_tmr_at_fmr

    def compute_metrics() -> object:
        scores = compare_all_pairs(*load_arrays("all")[:2], CosineComparator()).scores
        return compute_eer_and_threshold(scores), compute_tmr_at_fmr(scores, 1e-5)

    return compute_metrics


def prepare_pe_miu() -> Work:
    from faceveil.methods.baselines.pe_miu import BlockMatchingComparator

    values = load_arrays("test")[0][:2001]
    return lambda: BlockMatchingComparator(16).paired(values[:-1], values[1:])


def prepare_training_steps(is_optimised: bool) -> Work:
    import torch

    from faceveil.balance.training.distributed import ProcessGroup
    from faceveil.balance.training.examples import TrainingExamples
    from faceveil.balance.training.recipes import TrainingRecipe
    from faceveil.balance.training.trainer import TrainingModel

    examples = TrainingExamples(np.load("crops.npy"), np.arange(64), np.arange(64) // 4)
    model = TrainingModel(
        TrainingRecipe("iresnet50", "softmax", 1, 16, 0, 1, mixed_precision=is_optimised), examples, ProcessGroup.join()
    )
    if not is_optimised:
        model.to(memory_format=torch.contiguous_format)
        model.network.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=is_optimised)

    def run_steps(count: int) -> None:
        for step in range(count):
            optimiser.zero_grad()
            model(step).backward()
            optimiser.step()

    run_steps(1)
    return lambda: run_steps(2)


def run_peer_experiment() -> None:
    train, validation = load_arrays("train"), np.load("parts.npz")["validation"]
    (embeddings, subject_indices, is_female), validation_arrays = (
        [array[mask] for array in train] for mask in (~validation, validation)
    )
    for head in train_angular_head(embeddings, np.unique(subject_indices, return_inverse=True)[1], is_female, 100):
        run_classifiers(head(validation_arrays[0]), *validation_arrays[1:])
    run_classifiers(head(load_arrays("test")[0]), *load_arrays("test")[1:])


def run_peer_fit() -> None:
    list(train_angular_head(*load_arrays("train"), 100))


def run_peer_classifiers() -> None:
    run_classifiers(*load_arrays("test"))


def run_faceveil_embed() -> None:
    import faceveil

    faceveil.embed("photos", MODEL, output="out.h5")


def run_peer_embed() -> None:
    np.save("out.npy", embed_crops(Path(MODEL), align_photos(list_photos("photos"))))


def build_python_command(function: Callable[[], None]) -> str:
    """Return the shell command that calls `function` of this module, so that its imports are timed too."""
    return f"python -c 'from benchmarks import jobs; jobs.{function.__name__}()'"


def create_embedding_job(model: str) -> Job:
    peer = wrap_peer(lambda: embed_crops(Path(f"{model}.onnx"), load_crops(model)), "onnxruntime")
    return Job(partial(prepare_embedding, model), peer)


def create_elimination_job(method: str, step: int, max_eliminated_count: int, **settings: object) -> Job:
    peer = wrap_peer(
        lambda: eliminate_features(*load_arrays("train")[::2], step, max_eliminated_count, bool(settings)),
        "sklearn.ensemble",
    )
    return Job(partial(prepare_fitting, method, most=max_eliminated_count, **settings), peer)


def build_project_reset_command(name: str, arguments: str = "") -> str:
    """Return the command that creates and runs a project, or resets it to its state before any experiment."""
    create_command = f"faceveil init {name}-$SIDE {arguments} && cd {name}-$SIDE && dvc repro"
    return (
        f"(test -d {name}-$SIDE || ({create_command} && git add --all && git commit --message Baseline)) && cd "
        f"{name}-$SIDE"
        " && git reset --hard && dvc checkout --force dvc.yaml && rm -rf .dvc/cache/runs"
    )


RESET_SAMPLE, RESET_STUDY = (
    build_project_reset_command("sample"),
    build_project_reset_command("study", "--templates all.npz"),
)
EXPERIMENT = "dvc exp run -S alpha=26"
PEER_CLASSIFIERS = wrap_peer(run_peer_classifiers, "sklearn.linear_model", "sklearn.model_selection")
PEER_EMBED = build_python_command(run_peer_embed)
JOBS = {
    "photos-cli": Job(
        f"faceveil embed photos --backbone {MODEL} -o out.h5", PEER_EMBED, "rm -f out.h5", has_baseline=True
    ),
    "photos-python": Job(build_python_command(run_faceveil_embed), PEER_EMBED, "rm -f out.h5"),
    "photos-dvc": Job(
        "cd fresh && dvc repro extract",
        PEER_EMBED,
        f"rm -rf fresh && faceveil init fresh --photos photos --labels labels --backbone {MODEL}",
        has_baseline=True,
    ),
    "align": Job(
        partial(prepare_alignment, "photos"), wrap_peer(lambda: align_photos(list_photos("photos")), "facenet_pytorch")
    ),
    # The same smallest face, as a share of the photo, as at 250 pixels.
    "align-12mp": Job(
        partial(prepare_alignment, "large"),
        wrap_peer(lambda: align_photos(list_photos("large"), 720, 1), "facenet_pytorch"),
    ),
    "embed-mobilefacenet": create_embedding_job("mobilefacenet"),
    "embed-edgeface": create_embedding_job("edgeface"),
    "embed-iresnet50": create_embedding_job("iresnet50"),
    "angular": Job(
        partial(prepare_fitting, "angular", epochs=20),
        wrap_peer(lambda: list(train_angular_head(*load_arrays("train"), 20)), "torch._dynamo"),
    ),
    "classifiers": Job(prepare_classifiers, PEER_CLASSIFIERS),
    "audit": Job(prepare_audit, PEER_CLASSIFIERS),
    "audit-cli": Job("faceveil audit test.npz", build_python_command(run_peer_classifiers), has_baseline=True),
    "fit-cli": Job(
        "faceveil fit train.npz -o out.onnx --allow-leakage",
        build_python_command(run_peer_fit),
        "rm -f out.onnx",
        has_baseline=True,
    ),
    "all-pairs": Job(
        prepare_all_pairs, wrap_peer(lambda: evaluate_all_pairs(*load_arrays("all")[:2]), "sklearn.metrics")
    ),
    "pe-miu": Job(
        prepare_pe_miu,
        wrap_peer(
            lambda: list(map(compare_pe_miu, embeddings := load_arrays("test")[0][:2001], embeddings[1:])),
            "scipy.optimize",
        ),
    ),
    "ive": create_elimination_job("ive", 20, 200),
    "multi-ive": create_elimination_job("multi-ive", 3, 30, transforms="pca", locked=0),
    "training-step": Job(partial(prepare_training_steps, True), partial(prepare_training_steps, False)),
    "experiment": Job(
        f"cd study-$SIDE && {EXPERIMENT}", build_python_command(run_peer_experiment), RESET_STUDY, has_baseline=True
    ),
    "experiment-sample": Job(f"cd sample-$SIDE && {EXPERIMENT}", "", RESET_SAMPLE, has_baseline=True),
    "idle-repro": Job("cd sample-$SIDE && dvc repro", "cd sample-ours && dvc status", RESET_SAMPLE),
    "help": Job("faceveil --help", "python -c 'import numpy'"),
}

if __name__ == "__main__":
    work = getattr(JOBS[sys.argv[1]], sys.argv[2])()
    start = time.perf_counter()
    work()
    print(time.perf_counter() - start)
