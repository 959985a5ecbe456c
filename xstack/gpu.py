"""Launch CUDA source through CuPy, with the checks of arguments that `RawKernel` does not make.

No kernel has a barrier or shared memory, so the tests can run the same source on a CPU, thread by thread.
"""

import queue
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

OPTIONS = ("--std=c++17",)
_TYPES = {"i8": "signed char", "u8": "unsigned char", "i16": "short", "u16": "unsigned short", "i32": "int"}
_TYPES |= {"i64": "long long", "f32": "float", "f64": "double"}
_PRELUDE = """
#define KERNEL(name, ...) extern "C" __global__ void name(i32 nx, i32 ny, i32 z0, __VA_ARGS__)
#define THREAD \\
    const i32 x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y; \\
    [[maybe_unused]] const i32 z = z0 + blockIdx.z; \\
    if (x >= nx || y >= ny) return
struct Window { i64 start, top, rows, left, columns; };  // one exposure's row of a layout
template <class T> __device__ T clamp(T x, T low, T high) { return x < low ? low : x > high ? high : x; }
"""
_MOST_BLOCKS = 65535  # along z
_NO_MEMORY = 2  # the status, from the driver and the runtime alike
# Two tasks at a time are on the GPU, so one's copies overlap the other's kernels, while the rest read their tiles.
_STREAMS: queue.SimpleQueue[Any] = queue.SimpleQueue()
for _ in range(2):
    _STREAMS.put(None)


def cupy() -> Any:
    return import_module("cupy")


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray:
    return cupy().empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray:
    return cupy().zeros(shape, dtype)


def upload(array: NDArray, dtype: DTypeLike | None = None) -> NDArray:
    """A contiguous array on the GPU: the same one, if it already is."""
    if isinstance(array, np.ndarray):
        return cupy().asarray(np.ascontiguousarray(array, dtype))
    return cupy().ascontiguousarray(array, dtype)


@contextmanager
def holding(*arrays: NDArray) -> Iterator[tuple[NDArray, ...]]:
    """Wait for a turn on the GPU, and give copies of `arrays` there."""
    stream = _STREAMS.get()
    try:
        stream = stream or cupy().cuda.Stream(non_blocking=True)
        with stream:
            yield tuple(map(upload, arrays))
            stream.synchronize()
    except RuntimeError as error:
        if getattr(error, "status", None) == _NO_MEMORY:  # CuPy raises MemoryError only for its own arrays.
            raise MemoryError(str(error)) from error
        raise
    finally:
        _STREAMS.put(stream)


def _argument(kernel: str, declaration: str, value: Any) -> Any:
    match = re.fullmatch(r"\s*(const )?([iuf])(\d+)(\*?) (\w+)\s*", declaration)
    assert match, declaration
    read_only, kind, bits, pointer, name = match.groups()
    dtype = np.dtype(f"{kind}{int(bits) // 8}")
    if not pointer:
        return dtype.type(float(value) if kind == "f" else int(value))
    if read_only:
        return upload(value, dtype)
    if isinstance(value, np.ndarray) or value.dtype != dtype or not value.flags.c_contiguous:
        raise TypeError(f"{kernel} writes to {name}, which must be a contiguous {dtype} array on the GPU.")
    return value


class Kernels:
    """The kernels of one `.cu` file. `constants` are defined in it."""

    def __init__(self, module_file: str, name: str, **constants: float) -> None:
        self._path, self._constants, self._lock = Path(module_file).with_name(name), constants, threading.Lock()
        self._module: Any = None

    @cached_property
    def source(self) -> str:
        lines = [f"typedef {meaning} {name};" for name, meaning in _TYPES.items()]
        for name, value in self._constants.items():
            whole = isinstance(value, int | np.integer)
            lines.append(f"constexpr i32 {name} = {value};" if whole else f"constexpr f32 {name} = {float(value)!r};")
        return "\n".join([*lines, _PRELUDE, self._path.read_text(encoding="utf-8")])

    @cached_property
    def _signatures(self) -> dict[str, list[str]]:
        found = re.findall(r"^KERNEL\((\w+),([^)]*)\)", self.source, re.MULTILINE)
        return {name: parameters.split(",") for name, parameters in found}

    def compiled(self) -> Any:
        with self._lock:
            if self._module is None:
                module = cupy().RawModule(code=self.source, options=OPTIONS)
                module.compile()
                self._module = module
        return self._module

    def launch(self, name: str, threads: tuple[int, ...], *values: Any) -> None:
        """Run a kernel in (z, y, x) `threads`. Arrays that it only reads may be on the host."""
        depth, rows, columns = map(int, threads)
        if min(depth, rows, columns) <= 0:
            return
        arguments = [_argument(name, *pair) for pair in zip(self._signatures[name], values, strict=True)]
        block, function = (32, 4) if rows > 1 else (64, 1), self.compiled().get_function(name)
        for first in range(0, depth, _MOST_BLOCKS):
            grid = (-(-columns // block[0]), -(-rows // block[1]), min(_MOST_BLOCKS, depth - first))
            function(grid, (*block, 1), (np.int32(columns), np.int32(rows), np.int32(first), *arguments))
