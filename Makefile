PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Bytecode is written on first use. pip would make it for far more modules, and tests start many a Python of their own.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/pip install --quiet --no-compile

QUICK := tests/ir tests/language tests/autodiff tests/golden

.PHONY: demo test test-quick test-gpu fuzz lint bench

demo: $(VENV)/has-einkern
	$(BIN)/python examples/quickstart.py

# Compilers allocate in bursts. A heap that keeps its pages, and huge ones, spares them a quarter of their page faults.
test: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216:glibc.malloc.mmap_threshold=33554432
test: $(VENV)/has-pycuda
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -rfEs $(TEST)

test-quick: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(QUICK)

test-gpu: $(VENV)/has-pycuda
	$(BIN)/python benchmarks/hardware.py

fuzz: $(VENV)/has-test
	$(BIN)/python tests/fuzz $(FUZZ)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-test
	$(PIP) -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/held_out.py
	$(BIN)/python benchmarks/irregular_ops.py
	$(BIN)/python benchmarks/lean_ops.py
	$(BIN)/python benchmarks/whole_models.py
	$(BIN)/python benchmarks/lengths.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/interop.py
	$(BIN)/python benchmarks/deploy.py
	$(BIN)/python benchmarks/from_c.py
	$(BIN)/python benchmarks/dynamic.py
	$(BIN)/python benchmarks/dynamic_sizes.py

$(VENV)/has-einkern: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/has-pycuda-wheel:
	tests/cuda/build_pycuda.sh $(PYTHON) $(VENV)/wheels
	touch $@

$(VENV)/has-pycuda: $(VENV)/has-test $(VENV)/has-pycuda-wheel
	$(PIP) $(VENV)/wheels/pycuda-*.whl
	touch $@

$(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: $(VENV)/has-einkern
	$(PIP) --editable ".[examples,$*]"
	touch $@
