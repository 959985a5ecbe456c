"""The CUDA path against the CPU's: on the host in every test run, and on a real GPU in `make gpu-check`."""

import ctypes
import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, files

import numpy as np
import pytest

import xstack
from benchmarks import gpu_check, gpu_kernels
from benchmarks.sizes import Size
from benchmarks.workloads import WIDE
from tests.helpers import assert_same_objects
from xstack import devices, gpu, stages
from xstack.buffers import Buffers
from xstack.candidates import follow
from xstack.cube.boxes import Box
from xstack.cube.stack import stack_of
from xstack.likelihood.calibrate import calibrate
from xstack.likelihood.codes import SNR_OF_CODE
from xstack.likelihood.packed import PackedImages, Tile, pack_task
from xstack.paths import locate


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("module", devices.CUDA_MODULES)
def test_nvrtc_compiles_the_source(module, architecture):
    try:
        paths = sorted(str(file.locate()) for file in files("nvidia-cuda-nvrtc") if ".so." in file.name)
    except PackageNotFoundError:
        pytest.skip("NVRTC is not built for this system")
    _, nvrtc = (ctypes.CDLL(path) for path in paths if ".alt." not in path)  # Its built-in functions load first.
    program, size, source = ctypes.c_void_p(), ctypes.c_size_t(), import_module(module).KERNELS.source
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    options = [option.encode() for option in (*gpu.OPTIONS, "-ftz=true", f"-arch={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    assert (status, log.value.decode()) == (0, "")
    assert nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)) == 0 and size.value > 1000


@pytest.mark.parametrize("differenced", [False, True])
def test_likelihood_images_equal_the_cpus(cuda, awkward, tmp_path, differenced):
    stack = stack_of(awkward.cube, differenced=differenced)
    model, results = calibrate(stack, 0.01, lambda task, model, boxes: [task(model, box) for box in boxes]), []
    for device in ("cpu", "cuda"):
        images = PackedImages.under(locate(tmp_path / device), model, stack.shape)
        images = images.holding([pack_task((images, device, Buffers()), Tile((0, 0), stack.shape))])
        results.append(images.pixels.read(np.arange(len(stack)), np.zeros((1, 1, 2), int), stack.shape).astype(int))
    ours, theirs = results
    assert np.count_nonzero(ours) > 0.5 * ours.size and (ours != theirs).mean() < 1e-3
    assert (np.abs(SNR_OF_CODE[ours & 255] - SNR_OF_CODE[theirs & 255]) > 0.07).mean() < 1e-4


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_candidates_equal_the_cpus(cuda, awkward, device):
    table = xstack.search(awkward.cube, awkward.motion, device=device)
    on_cpu = xstack.search(awkward.cube, awkward.motion, device="cpu")
    assert (table.meta["gpus"] > 0, on_cpu.meta["gpus"]) == (True, 0) and list(table["flags"]) == list(on_cpu["flags"])
    assert_same_objects(table, on_cpu, 1e-3)
    if cuda is not None:
        kernels = {name for module in devices.CUDA_MODULES for name in import_module(module).KERNELS._signatures}
        assert cuda.launched == kernels


def test_follow_up_on_the_gpu_keeps_the_seeds_that_climb(cuda, awkward, monkeypatch):
    counts = []

    def compare(values, layout, night, seeds, keep):
        kept = follow.promising(values, layout, night, seeds, keep)
        cutouts, curve = follow.Cutouts(values.get(), layout), np.empty((2, len(layout)))
        a, b = follow.nearest_pairs(cutouts, night, seeds)
        seeds = seeds[a / np.sqrt(b) >= seeds[:, 4]]
        peaks = np.array([follow._climb(cutouts, night, seed[:4].copy(), keep, curve) for seed in seeds])
        assert set(map(tuple, seeds[peaks >= keep])) <= set(map(tuple, kept))
        counts.append((len(seeds), (peaks >= keep).sum(), len(kept)))
        return kept

    monkeypatch.setattr(stages, "promising", compare)
    xstack.search(awkward.cube, awkward.motion, device="cuda", threshold=6)
    tried, climbed, kept = np.sum(counts, axis=0)
    assert kept - climbed < 0.2 * (tried - climbed)


@pytest.mark.parametrize("bytes_free", [3e6, 100], ids=["split", "left to the CPU"])
def test_a_tile_that_does_not_fit_is_split(cuda, awkward, monkeypatch, bytes_free):
    upload, sizes = gpu.upload, []

    def scarce(array, dtype=None):
        sizes.append(array.size * array.dtype.itemsize)
        if isinstance(array, np.ndarray) and sizes[-1] > bytes_free:
            raise MemoryError
        return upload(array, dtype)

    assert devices.gpu_problem() == ""
    monkeypatch.setattr(gpu, "upload", scarce)
    assert_same_objects(xstack.search(awkward.cube, awkward.motion, device="cuda"), awkward.table)
    assert max(sizes) > bytes_free and (bytes_free == 100 or any(1e6 < size <= bytes_free for size in sizes))


def test_halves_cover_a_box():
    assert Box(4, 14, 0, 7).halves(4) == (Box(4, 12, 0, 7), Box(12, 14, 0, 7))


def test_the_kernel_check_imports_only_numpy():
    code = "import sys, benchmarks.gpu_check; print({'numba', 'scipy', 'astropy', 'dask', 'xarray'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("name", ["wide", "night"])
def test_the_kernel_check_finds_its_planted_movers(cuda, name):
    result = gpu_kernels.measure(name, Size((90, 100), 30, 4.0, 16), planted=4)
    assert result["planted_found"] == 4 and result["seeds_returned"] < result["survivors"]


def test_the_check_of_candidates_tells_same_from_different(cuda, tmp_path):
    small = replace(WIDE, night=replace(WIDE.night, shape=(200, 200), exposures=20), longest_px=30, planted=8)
    assert json.dumps(gpu_check.candidates(small, tmp_path, kept := {})).startswith('{"passed": true')
    assert not gpu_check._compare(kept["wide"][2][1:], kept["wide"][2])["passed"]
