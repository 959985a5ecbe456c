"""Where a task's arrays live: on this process's GPU if it has a usable one, else on the CPU."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from xstack import gpu
from xstack.cube.boxes import Box

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
# Gives some arrays as the device holds them, for the length of a `with` block.
Place = Callable[..., AbstractContextManager[tuple[NDArray, ...]]]
CUDA_MODULES = ("xstack.likelihood.cuda", "xstack.engine.kernels.cuda", "xstack.candidates.cuda")
_SMALLEST_PIECE = 64


@cache
def _find_gpus() -> tuple[int, str]:
    if find_spec("cupy") is None:
        return 0, "CuPy is not installed. Install xstack with its cuda extra."
    try:
        return gpu.cupy().cuda.runtime.getDeviceCount(), "CUDA sees no device."
    except (ImportError, RuntimeError) as error:
        return 0, f"CUDA does not start ({_first_line(error)})."


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip(" =")), type(error).__name__)


def gpu_count() -> int:
    """Counts without starting a CUDA context, which would hold memory on the first GPU."""
    return _find_gpus()[0]


@cache
def gpu_problem() -> str:
    """Why this process cannot use a GPU; empty if it can."""
    count, cause = _find_gpus()
    if count == 0:
        return cause
    try:
        with gpu.holding(np.ones((2, 2), np.float32)) as (array,):
            on_host(np.flatnonzero(import_module(CUDA_MODULES[0]).smooth(array, 3.0) > 0))
            for name in CUDA_MODULES:
                import_module(name).KERNELS.compiled()
    except Exception as error:  # The driver, the compiler and CuPy each have their own errors.
        logging.getLogger("xstack").warning("The GPU cannot be used: %s", error)
        return f"the GPU cannot run CuPy's kernels ({_first_line(error)})."
    return ""


def why_no_gpu(device: str) -> str:
    """Why this process uses no GPU under a `--device` setting; empty if it uses one."""
    return "--device cpu" if device == "cpu" else gpu_problem()


def on_host(array: NDArray) -> NDArray:
    return array if isinstance(array, np.ndarray) else array.get()


def twin(cpu: Function) -> Function:
    """If its first argument is on a GPU, a primitive is run by its namesake in the `cuda` module beside it."""

    @wraps(cpu, updated=())
    def dispatch(array: NDArray, *arguments: Any) -> Any:
        if isinstance(array, np.ndarray):
            return cpu(array, *arguments)
        cuda = import_module(cpu.__module__.rpartition(".")[0] + ".cuda")
        return getattr(cuda, cpu.__name__.lstrip("_"))(array, *arguments)

    return cast(Function, dispatch)


def in_pieces(device: str, work: Callable[[Box, Place], Result], box: Box, multiple: int = 1) -> list[Result]:
    """Do `work` on a box. Where the GPU's memory runs out, do its halves, and in the end use the CPU."""
    if not why_no_gpu(device):
        try:
            return [work(box, gpu.holding)]
        except MemoryError:
            pass  # The retry is outside, as the traceback holds the arrays.
        if max(box.shape) >= 2 * max(_SMALLEST_PIECE, multiple):
            return [result for half in box.halves(multiple) for result in in_pieces(device, work, half, multiple)]
    return [work(box, lambda *arrays: nullcontext(arrays))]
