from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import settings

import xstack
from tests import host_cuda
from tests.helpers import LopsidedNight, mover, pixels, write
from xstack import devices, gpu
from xstack.synthetic import Night

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["cuda on the host", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    """The CUDA path, with its source compiled for this CPU, or on a real GPU."""
    if request.param == "gpu":
        assert devices.gpu_problem() == ""
        yield None
    else:
        with host_cuda.installed() as device:
            yield device


@pytest.fixture(scope="module", params=["cpu", "cuda on the host", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    with host_cuda.installed() if request.param == "cuda on the host" else nullcontext():
        yield (lambda *arrays: nullcontext(arrays)) if request.param == "cpu" else gpu.holding


@pytest.fixture
def no_nulls(monkeypatch):
    """For tests of other things. The Gaussian threshold is the lower one, and several times as quick."""
    monkeypatch.setattr("xstack.settings.DEFAULT_NULLS", 0)


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """Not square, at high declination, across RA = 0, mirrored, with uneven times, lopsided PSFs and a gap."""
    night = LopsidedNight(
        shape=(220, 330),
        exposures=30,
        fwhm=3.0,
        seeing_change=0.12,
        cloud_mag=0.6,
        elongation=0.3,
        moffat_beta=3.5,
        dither_px=12,
        rotation_deg=2.0,
        stars_per_mpx=2500,
        centre=(0.01, 78.0),
        mirrored=True,
        uneven=True,
        seed=3,
    )
    movers = [
        mover(night, 60, 60, 9, 4, 400),
        mover(night, 250, 150, -6, 11, 60),
        mover(night, 154, 170, 12, -3, 35),  # over the gap
        mover(night, 333, 50, 13, 2, 40),  # leaves the field
        mover(night, 110, 120, -5, -8, 15),
    ]
    folder = tmp_path_factory.mktemp("awkward")
    frames = write(night, folder / "frames", movers)
    cube, motion = xstack.ingest(frames, folder / "cube.zarr"), pixels(3, 15)
    table = xstack.search(cube, motion, output=folder / "run")
    return SimpleNamespace(
        night=night, movers=movers, folder=folder, frames=frames, cube=cube, motion=motion, table=table
    )


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Twelve small difference images with one mover."""
    night = Night(shape=(80, 96), exposures=12, seed=1)
    movers = [mover(night, 40, 45, 5, -3, 20)]
    frames = write(night, tmp_path_factory.mktemp("plain"), movers)
    return SimpleNamespace(night=night, movers=movers, frames=frames, motion=pixels(2, 8))
