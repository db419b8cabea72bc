"""Inference engines: onnxruntime and OpenVINO on the CPU, and torch on a GPU."""

import ctypes
import platform
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module, util
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import onnxruntime

from faceveil.core.errors import FaceveilError, log
from faceveil.io.onnx_models import create_session

FLOAT32, FLOAT16, BFLOAT16, MIXED_PRECISION = "float32", "float16", "bfloat16", "bfloat16 products"
CUDA, OPENVINO = "cuda", "openvino"
CUDA_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
InferenceFunction = Callable[[np.ndarray], np.ndarray]

# Threads that load one model concurrently must get the same instance.
_load_lock = threading.Lock()


class InferenceError(FaceveilError):
    """An engine failed to load or to run a model."""


@dataclass(frozen=True)
class Engine:
    """An inference library, with its version and numeric precision."""

    name: str
    version: str
    precision: str = FLOAT32
    # The torch device, or None if the engine does not use torch.
    device: str | None = None

    def load(
        self, model_file: Path, file_stamp: Hashable, output_name: str, shape: tuple[int, ...]
    ) -> InferenceFunction:
        """Return a function from one full input batch to its embeddings.

        Args:
            model_file: The ONNX file.
            file_stamp: A value that changes whenever the model's files do, which invalidates the loaded model.
            output_name: The output that is the embedding.
            shape: The shape of an input batch.
        """
        with _load_lock:
            # Only OpenVINO compiles for one shape. The other engines serve every batch size.
            return _load_model(self, model_file, file_stamp, output_name, shape if self.name == OPENVINO else ())


PORTABLE_ENGINE = Engine("onnxruntime", onnxruntime.__version__)


def list_gpu_engines() -> list[Engine]:
    """Return the engines of this machine's NVIDIA GPU, fastest first. Without a GPU, torch is not imported."""
    if not _has_cuda_device():
        return []
    import torch

    if not torch.cuda.is_available():
        log.warning(f"torch {torch.__version__} cannot use this machine's GPU, so inference runs on the CPU.")
        return []
    try:
        version = f"torch {torch.__version__} on {torch.cuda.get_device_name()}"
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:  # This call initializes CUDA.
        log_gpu_fallback(error)
        return []
    return [Engine(CUDA, version, precision, "cuda") for precision in (FLOAT16, FLOAT32)]


def log_gpu_fallback(error: Exception) -> None:
    """Log a warning that inference runs on the CPU because of `error`, without the debugging advice of torch."""
    first_line = str(error).partition("\n")[0]
    log.warning(f"Inference failed on the GPU, so all photos are embedded on the CPU. The error was: {first_line}")


def _has_cuda_device() -> bool:
    try:
        return ctypes.CDLL(CUDA_DRIVER_LIBRARY).cuInit(0) == 0
    except OSError:
        return False


def list_fast_engines() -> list[Engine]:
    """Return the accelerated engines of this machine's CPU, fastest first."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not util.find_spec("openvino"):
        return []
    core, version = _import_openvino().Core(), _import_openvino().__version__
    supports_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # A result may differ in its last digits between processors, so the processor is part of the version.
    version = f"{version} on {core.get_property('CPU', 'FULL_DEVICE_NAME')}"
    return [
        Engine(OPENVINO, version, precision)
        for precision in ((BFLOAT16, MIXED_PRECISION, FLOAT32) if supports_bfloat16 else (FLOAT32,))
    ]


@lru_cache(maxsize=2)
def _load_model(
    engine: Engine, model_file: Path, file_stamp: Hashable, output_name: str, shape: tuple[int, ...]
) -> InferenceFunction:
    if engine.device:
        return _load_torch_model(model_file, output_name, engine.device, engine.precision == FLOAT16)
    if engine.name != OPENVINO:
        session = create_session(model_file)
        return lambda batch: session.run([output_name], {session.get_inputs()[0].name: batch})[0]
    core = _import_openvino().Core()
    network = core.read_model(model_file)
    network.reshape(list(shape))
    # Inference calls this too, and OpenVINO deadlocks if two threads make the first call concurrently.
    _import_openvino().Type.f32.to_dtype()
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    if engine.precision == MIXED_PRECISION:
        _convert_matmuls_to_bfloat16(network)
        settings["EXECUTION_MODE_HINT"] = "ACCURACY"  # Each operation in the type that the graph gives it.
    else:
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if engine.precision == BFLOAT16 else "f32"
    idle_requests: SimpleQueue[Any] = SimpleQueue()

    def run_request(batch: np.ndarray) -> np.ndarray:
        # Threads that shared one compiled model would be serialized, so another is compiled when all are busy.
        try:
            request = idle_requests.get_nowait()
        except Empty:
            request = core.compile_model(network, "CPU", settings).create_infer_request()
        embeddings = request.infer(batch, share_inputs=True)[output_name]
        idle_requests.put(request)
        return embeddings

    return run_request


def _load_torch_model(model_file: Path, output_name: str, device: str, float16: bool) -> InferenceFunction:
    import torch  # These imports are slow, and only a GPU needs them.

    from faceveil.extraction.backbones.model_files import load_model_with_weights
    from faceveil.io.torch_graph import TorchGraph

    graph = TorchGraph(load_model_with_weights(model_file)[0], device, output_name)

    def run_graph(batch: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(batch)
        embeddings = graph.run(inputs, float16).float().cpu().numpy().reshape(len(batch), -1)
        # A crop can exceed float16's range although no probe crop did.
        if float16 and (has_overflowed := ~np.isfinite(embeddings).all(axis=1)).any():
            embeddings[has_overflowed] = graph.run(inputs).cpu().numpy().reshape(len(batch), -1)[has_overflowed]
        return embeddings

    return run_graph


def _convert_matmuls_to_bfloat16(network: Any) -> None:
    """Multiply by weight matrices in bfloat16, and keep the residual sums in float32."""
    convert, types = _import_openvino().opset13.convert, _import_openvino().Type
    for node in network.get_ordered_ops():
        if node.get_type_name() == "MatMul" and node.input_value(1).get_node().get_type_name() == "Constant":
            consumers = node.output(0).get_target_inputs()
            for factor in node.inputs():
                factor.replace_source_output(convert(factor.get_source_output(), types.bf16).output(0))
            node.validate_and_infer_types()
            product = convert(node.output(0), types.f32).output(0)
            for consumer in consumers:
                consumer.replace_source_output(product)
    network.validate_nodes_and_infer_types()


@lru_cache
def _import_openvino() -> Any:
    """Import OpenVINO without its converter, whose import sends a usage event. The runtime has no telemetry."""
    converter = "openvino.tools.ovc"
    if converter in sys.modules:
        return import_module("openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[converter]
