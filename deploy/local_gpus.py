"""Keep one Dask worker running on each of this machine's GPUs, for `xstack --scheduler ADDRESS`."""

import argparse
import signal
import sys
from contextlib import suppress

import dask.system

from xstack import devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Choose GPUs with CUDA_VISIBLE_DEVICES.")
    parser.add_argument("--port", type=int, default=8786, help="on 127.0.0.1; 0 takes any that is free (default 8786)")
    parser.add_argument("--threads", type=int, help="for each worker (default: its share of the cores, at least 2)")
    parser.add_argument("--memory", default="auto", help="host memory for each worker (default: its share)")
    options = parser.parse_args()
    if options.threads is not None and options.threads < 1:
        parser.error("--threads must be at least 1.")
    if (count := devices.gpu_count()) == 0:
        parser.error(f"no usable GPU: {devices.gpu_problem()}")
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        parser.error(f"{error}. Install xstack with its cuda extra.")
    with LocalCUDACluster(
        # dask-cuda's default is one thread, but ingest and refinement use the CPU.
        threads_per_worker=options.threads or max(2, dask.system.CPU_COUNT // count),
        memory_limit=options.memory,
        host="127.0.0.1",
        scheduler_port=options.port,
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(cluster.scheduler_address, flush=True)
        print(f"Give that address to --scheduler. GPUs: {count}. Ctrl-C stops the workers.", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            while True:
                signal.pause()


if __name__ == "__main__":
    main()
