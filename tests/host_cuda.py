"""A stand-in for CuPy that compiles the real CUDA source with the C++ compiler, and runs its threads in a loop.

Its arrays refuse what CuPy's refuse: mixing with NumPy's, and silent conversion. New memory holds junk.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from xstack import devices, gpu

SHIM = """
#include <algorithm>
#include <cstring>
#include <math.h>
#include <utility>
#define __global__
#define __device__ inline
using std::max; using std::min;
struct Three { unsigned x, y, z; };
static thread_local Three blockIdx, blockDim, threadIdx;
inline int __float_as_int(float value) { int bits; std::memcpy(&bits, &value, 4); return bits; }
template <class T> T atomicAdd(T* total, T more) { T before = *total; *total += more; return before; }
template <class T> void atomicMax(T* most, T value) { *most = max(*most, value); }
// As the driver does, take each argument from its address. Threads run backward, as no order is promised.
template <class... A, size_t... I>
int run(void (*kernel)(A...), const unsigned* shape, void** arguments, const int* sizes, std::index_sequence<I...>) {
    if (sizes[0] != sizeof...(A) || ((sizes[I + 1] != sizeof(A)) || ...)) return 1;
    blockDim = {shape[3], shape[4], 1};
    for (unsigned z = shape[2]; z--;)
        for (unsigned y = shape[1] * shape[4]; y--;)
            for (unsigned x = shape[0] * shape[3]; x--;) {
                blockIdx = {x / shape[3], y / shape[4], z}, threadIdx = {x % shape[3], y % shape[4], 0};
                kernel(*(A*)arguments[I]...);
            }
    return 0;
}
template <class... A> auto indices(void (*)(A...)) { return std::index_sequence_for<A...>(); }
#define LAUNCHER(name) extern "C" int launch_##name(const unsigned* shape, void** arguments, const int* sizes) \\
    { return run(name, shape, arguments, sizes, indices(name)); }
"""


def _inner(value):
    if isinstance(value, tuple):
        return tuple(map(_inner, value))
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy does not mix its arrays with NumPy's.")
    return value.host if isinstance(value, Array) else value


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, host):
        self.host = np.asarray(host)
        self.shape, self.dtype, self.size, self.flags = host.shape, host.dtype, host.size, host.flags

    def __array__(self, *_, **__):
        raise TypeError("CuPy's arrays come to the host only by get().")

    def __array_ufunc__(self, function, method, *values, **options):
        return Array(getattr(function, method)(*_inner(values), **{key: _inner(v) for key, v in options.items()}))

    def __array_function__(self, function, _, values, options):
        assert function in (np.flatnonzero, np.where, np.zeros_like), f"check that CuPy has {function}"
        return Array(function(*_inner(values), **options))

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return Array(self.host[_inner(index)])

    def __setitem__(self, index, value):
        self.host[_inner(index)] = _inner(value)

    def ravel(self):
        return Array(self.host.ravel())

    def reshape(self, *shape):
        return Array(self.host.reshape(*shape))

    def get(self):
        return self.host.copy()


@cache
def _library(code):
    launchers = "".join(f"LAUNCHER({name})\n" for name in re.findall(r"^KERNEL\((\w+)", code, re.MULTILINE))
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-o", library := Path(folder, "k.so"), "-xc++", "-"]
        subprocess.run(command, input=SHIM + code + launchers, text=True, check=True)
        return ctypes.CDLL(str(library))


class Device:
    """The `cupy` module."""

    __spec__ = ModuleSpec("cupy", None)

    def __init__(self):
        self.launched = set()
        self.cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 1), Stream=Stream)

    def empty(self, shape, dtype):
        return Array(np.full(shape, 77, dtype))

    def zeros(self, shape, dtype):
        return Array(np.zeros(shape, dtype))

    def asarray(self, host):
        return Array(host.copy())

    def ascontiguousarray(self, array, dtype):
        return Array(np.ascontiguousarray(array.host, dtype))

    def RawModule(self, code, options):
        def launch(name, grid, block, values):
            assert min(grid) > 0 and max(grid[1:]) <= 65535 and np.prod(block) <= 1024
            assert all(isinstance(value, Array | np.generic) for value in values)
            raw = [np.array(np.uintp(v.host.ctypes.data) if isinstance(v, Array) else v) for v in values]
            addresses, sizes = [value.ctypes.data for value in raw], [len(raw), *(value.nbytes for value in raw)]
            arrays = np.array([*grid, *block], np.uint32), np.array(addresses, np.uintp), np.array(sizes, np.int32)
            assert getattr(_library(code), f"launch_{name}")(*(array.ctypes for array in arrays)) == 0, name
            self.launched.add(name)

        return SimpleNamespace(
            compile=lambda: _library(code), get_function=lambda name: lambda *details: launch(name, *details)
        )


class Stream:
    def __init__(self, non_blocking):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def synchronize(self):
        pass


def _gaussian_filter(values, sigma, mode, radius):
    return Array(ndimage.gaussian_filter(values.host, sigma, mode=mode, radius=radius))


def _reset():
    devices._find_gpus.cache_clear()
    devices.gpu_problem.cache_clear()
    for name in devices.CUDA_MODULES:
        import_module(name).KERNELS._module = None
    for _ in range(gpu._STREAMS.qsize()):
        gpu._STREAMS.get()
        gpu._STREAMS.put(None)


def install(modules=sys.modules):
    """Give this process a GPU."""
    import_module("xstack.api")  # Dask and xarray look for the real CuPy as they load.
    modules["cupy"], modules["cupyx.scipy.ndimage"] = Device(), SimpleNamespace(gaussian_filter=_gaussian_filter)
    _reset()


@contextmanager
def installed():
    if shutil.which("c++") is None:
        pytest.skip("there is no C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        install(modules := {})
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        yield modules["cupy"]
    _reset()
