PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow test-servers lint bench bench-ingest bench-cluster bench-evidence bench-orbits gpu-check

demo: $(READY)
	$(BIN)/xstack demo -o xstack-demo --overwrite

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -s -m slow

# Tests skip where SeaweedFS or Slurm is missing: see docs/deploying.md.
test-servers: $(READY)
	$(BIN)/python -m pip install -q -e ".[s3,slurm,gateway]" "dask-gateway-server[local]"
	$(BIN)/pytest -q -rs -m servers tests/servers

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks.speed

bench-ingest: $(READY)
	$(BIN)/python -m benchmarks.ingest

bench-cluster: $(READY)
	$(BIN)/python -m benchmarks.cluster

bench-evidence: $(READY)
	$(BIN)/python -m benchmarks.ecad
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.speed nulls

bench-orbits: $(READY)
	$(BIN)/python -m benchmarks.orbits
	$(BIN)/python -m benchmarks.ephemeris

# With the Python that you run, so that it works in any environment that has CuPy.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check gpu-check.json

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
