"""`make bench-cluster`: scaling, a cube far larger than the workers, the cost of a task, and the bytes it reads.

Needs 35 GB free in the temporary folder. `python -m benchmarks.cluster scaling overhead` runs only those parts.
"""

import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from distributed import Client, SubprocessCluster
from fsspec.implementations.local import LocalFileSystem

import xstack
from benchmarks.parts import run_parts
from benchmarks.sizes import THRESHOLD
from benchmarks.workloads import NIGHT, WIDE
from xstack.cube import chunks
from xstack.cube.boxes import Box
from xstack.tasks import Runner

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
TINY_TASKS = 10_000
LONG = replace(WIDE, name="long", night=replace(WIDE.night, shape=(1400, 1400)), longest_px=900)


def _cube(workload, folder):
    frames = workload.night.write(folder / workload.name, workload.movers())
    return xstack.ingest(frames, folder / f"{workload.name}.zarr", differenced=not workload.night.stars_per_mpx)


def _seconds(cube, workload, folder):
    os.sync()
    start = time.perf_counter()
    xstack.search(cube, workload.motion, threshold=THRESHOLD, output=folder / "run", overwrite=True)
    return time.perf_counter() - start


def scaling(folder):
    """Warm clusters of one and of two processes take turns, so that a drift of the machine's speed cancels."""
    cubes, seconds = {workload: _cube(workload, folder) for workload in (WIDE, NIGHT, LONG)}, {}
    for count in (1, 2, 2, 1):
        with Client(n_workers=count, memory_limit="4GB", **LOOPBACK):
            for workload in (WIDE, NIGHT):
                _seconds(cubes[workload], workload, folder)
            for workload, cube in cubes.items():
                seconds.setdefault((workload, count), []).append(_seconds(cube, workload, folder))
    for workload in cubes:
        slow, fast = (np.mean(seconds[workload, count]) for count in (1, 2))
        print(f"{workload.name}: {slow:.2f} s on one process, {fast:.2f} s on two: {slow / fast:.2f} times.")
    return slow / fast >= 1.8


def _alone(cube):
    start = time.perf_counter()
    xstack.search(cube, WIDE.motion, threshold=THRESHOLD, workers=1)
    return time.perf_counter() - start


def ceiling(folder):
    """What the machine allows: two separate searches at once, with no cluster, against one."""
    cube = _cube(WIDE, folder).encoding["source"]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        seconds = [np.mean(list(pool.map(_alone, [cube] * count))) for count in [2, *[1, 2] * 5]]
    print(f"wide: two separate processes do {2 * sum(seconds[1::2]) / sum(seconds[2::2]):.2f} times the work of one.")
    return True


def _peak_bytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def large(folder):
    workload = replace(NIGHT, night=replace(NIGHT.night, exposures=300))
    with Client(n_workers=2, memory_limit="1.5GB", **LOOPBACK) as client:
        before, cube = client.run(os.getpid), _cube(workload, folder)
        size = sum(path.stat().st_size for path in (folder / "night.zarr").rglob("*"))
        seconds, after, peaks = _seconds(cube, workload, folder), client.run(os.getpid), client.run(_peak_bytes)
    print(
        f"A cube of {size / 1e9:.1f} GB was made, and searched in {seconds:.0f} s, by two workers that peaked at "
        f"{max(peaks.values()) / 1e9:.2f} GB. Restarted: {len(set(after.values()) - set(before.values()))}."
    )
    return size >= 16e9 and before == after


def overhead(folder):
    """The screen's tasks are cut to tiles of 6 x 6 pixels, and recorded as usual."""
    workload = replace(WIDE, night=replace(WIDE.night, shape=(600, 600), exposures=12), longest_px=20)
    cube, real_map = _cube(workload, folder), Runner.map

    def tiny_map(runner, label, function, context, items, *rest):
        if label == "Searching":
            corners = product(range(0, 600, 6), repeat=2)
            items = [replace(items[0], tile=Box(y, y + 6, x, x + 6)) for y, x in corners]
            clocks = time.perf_counter, time.process_time, lambda: client.run_on_scheduler(time.process_time)
            real_map(runner, "Warming", function, context, items[:50])
            start = [clock() for clock in clocks]
            real_map(runner, "Tiny", function, context, items)
            wall, own, scheduler = (1e3 * (clock() - t) / TINY_TASKS for clock, t in zip(clocks, start, strict=True))
            print(
                f"{len(items):,} tasks, each {scheduler:.2f} ms of scheduler, {own:.2f} of client, {wall:.2f} in all."
            )
            items = items[:1]
        return real_map(runner, label, function, context, items, *rest)

    with (
        SubprocessCluster(n_workers=2, **LOOPBACK) as cluster,
        Client(cluster) as client,
        patch.object(Runner, "map", tiny_map),
    ):
        _seconds(cube, workload, folder)
    return True


def reading(folder):
    """What each stage's tasks ask for, and the whole rows that an object store would send them."""
    real_map, real_copy, real_ranges = Runner.map, chunks.ChunkFiles._copy, LocalFileSystem.cat_ranges
    counts, tally = {}, Counter()

    def counted_map(runner, label, function, context, items, *rest):
        tally.clear()
        results = real_map(runner, label, function, context, items, *rest)
        counts[label] = counts.get(label, Counter()) + tally + Counter(tasks=len(items))
        return results

    def counted_copy(files, out, *where):
        tally["wanted"] += out.nbytes
        real_copy(files, out, *where)

    def counted_ranges(system, paths, *ranges, **options):
        replies = real_ranges(system, paths, *ranges, **options)
        tally.update(requests=len(paths), sent=sum(len(reply) for reply in replies if isinstance(reply, bytes)))
        return replies

    for workload in (WIDE, NIGHT):
        cube = _cube(workload, folder)
        counts.clear()
        with (
            patch.object(Runner, "map", counted_map),
            patch.object(chunks.ChunkFiles, "_copy", counted_copy),
            patch.object(LocalFileSystem, "cat_ranges", counted_ranges),
            patch.object(chunks, "is_local", lambda _: False),
        ):
            xstack.search(cube, workload.motion, threshold=THRESHOLD, workers=1)
        for label, count in counts.items():
            wanted, sent, requests = (count[key] / count["tasks"] for key in ("wanted", "sent", "requests"))
            print(
                f"{workload.name}, {label}: {count['tasks']} tasks, each {wanted / 1e6:.0f} MB from a disk, or "
                f"{sent / 1e6:.0f} MB in {requests:.0f} requests from an object store."
            )
    return True


if __name__ == "__main__":
    run_parts(scaling, ceiling, large, overhead, reading)
