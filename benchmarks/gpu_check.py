"""`make gpu-check`: test and time the CUDA path on a real GPU, and write one JSON file.

The first step needs only CuPy and NumPy. A step that cannot run is recorded as failed, and the rest go on.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import gpu_kernels
from benchmarks.sizes import THRESHOLD
from xstack import gpu

TARGET_SAMPLES_PER_S, TARGET_TIMES_PLAIN = 5e13, 50  # for `wide` on an H100


def machine():
    cupy = gpu.cupy()
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return {"passed": True, "gpu": name, "cupy": cupy.__version__, "cores": len(os.sched_getaffinity(0))}


def kernels(name):
    result = gpu_kernels.measure(name)
    if name == "wide":
        fast = result["reference_samples_per_s"] >= TARGET_SAMPLES_PER_S and result["times_plain"] >= TARGET_TIMES_PLAIN
        result["meets_the_h100_target"] = bool(fast)
    return {"passed": result["planted_found"] >= 0.9 * result["planted"], **result}


def tests():
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], capture_output=True, text=True)
    return {"passed": run.returncode == 0, "output": (run.stdout + run.stderr)[-4000:]}


def _compare(table, expected):
    """Rows are matched by place, as rounding may swap the ranks of near ties, or tip one at the threshold."""
    ours, theirs = (
        np.column_stack([np.asarray(rows[name]) for name in ("x", "y", "vx", "vy", "snr")])[rows["accepted"]]
        for rows in (table, expected)
    )
    same = np.abs(ours[:, None] - theirs).max(axis=2) < 0.05
    unmatched = [*ours[~same.any(axis=1), 4], *theirs[~same.any(axis=0), 4]]
    passed = same.any() and all(snr < THRESHOLD + 0.05 for snr in unmatched)
    return {"passed": bool(passed), "accepted": len(ours), "accepted_on_cpu": len(theirs), "unmatched_snr": unmatched}


def _timed_search(cube, workload, device):
    import xstack

    for _ in range(2):  # The first run warms the workers.
        start = time.perf_counter()
        table = xstack.search(cube, workload.motion, threshold=THRESHOLD, device=device, progress=False)
    return time.perf_counter() - start, table


def candidates(workload, folder, kept):
    """From the cube to the candidates, on the GPU and on all the cores."""
    import xstack

    frames = workload.night.write(folder / workload.name, workload.movers())
    cube = xstack.ingest(frames, frames.with_suffix(".zarr"), differenced=not workload.night.stars_per_mpx)
    (seconds, table), (cpu_seconds, on_cpu) = (_timed_search(cube, workload, device) for device in ("cuda", "cpu"))
    kept[workload.name] = workload, cube, on_cpu
    return {**_compare(table, on_cpu), "seconds": seconds, "cpu_seconds": cpu_seconds, "plan": table.meta["plan"]}


def cluster(workload, cube, on_cpu):
    """Two dask-cuda workers, which share the card if there is only one."""
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    count = min(2, gpu.cupy().cuda.runtime.getDeviceCount())
    with ExitStack() as scope:
        local = LocalCUDACluster(n_workers=count, threads_per_worker=4, host="127.0.0.1", dashboard_address=None)
        client = scope.enter_context(Client(scope.enter_context(local)))
        if count == 1:  # LocalCUDACluster names its workers by card, so it cannot put two on one.
            command = f"-m dask cuda worker {local.scheduler_address} --nthreads 4 --host 127.0.0.1 --no-dashboard"
            scope.callback(scope.enter_context(subprocess.Popen([sys.executable, *command.split()])).terminate)
        client.wait_for_workers(2, timeout=60)
        seconds, table = _timed_search(cube, workload, "cuda")
    result = _compare(table, on_cpu)
    return {**result, "passed": result["passed"] and table.meta["gpus"] == 2, "seconds": seconds}


def _workload(name):
    from benchmarks import workloads

    return getattr(workloads, name.upper())


def main(path):
    report, kept = {}, {}
    with tempfile.TemporaryDirectory(prefix="xstack-gpu-check-") as scratch:
        steps = {
            "machine": machine,
            **{f"kernels, {name}": partial(kernels, name) for name in ("wide", "night")},
            "tests": tests,
            "cube to candidates, wide": lambda: candidates(_workload("wide"), Path(scratch), kept),
            "dask-cuda": lambda: cluster(*kept["wide"]),
            "cube to candidates, night": lambda: candidates(_workload("night"), Path(scratch), kept),
        }
        for name, step in steps.items():
            start = time.perf_counter()
            try:
                report[name] = step()
            except Exception:
                report[name] = {"passed": False, "error": traceback.format_exc(limit=-3)}
            report[name]["step_seconds"] = round(time.perf_counter() - start, 1)
            print(f"{name}: {json.dumps(report[name], indent=2)}", flush=True)
            Path(path).write_text(json.dumps(report, indent=2))
            if not report["machine"]["passed"]:
                return "There is no usable GPU, or CuPy is not installed."
    failed = [name for name, result in report.items() if not result["passed"]]
    return f"Failed: {'; '.join(failed)}. See {path}." if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
