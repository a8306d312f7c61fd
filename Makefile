PYTHON ?= python3
VENV ?= .venv
# Further requirements for $(VENV), such as another TensorFlow.
PINS ?=
TESTS ?= tests
MARKED ?= not slow
# For test-generated, test-sessions and test-mutants: how many programs are to be kept, the first seed, and who runs them.
COUNT ?= 500
FIRST ?= 0
SIDES ?= legacy modern
BIN = $(VENV)/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3
PYTEST = scripts/offline $(BIN)/python -m pytest -n 2 --dist worksteal
PYTHON37 := $(firstword $(wildcard $(HOME)/.pyenv/versions/3.7*/bin/python) $(shell command -v python3.7))

.PHONY: bench demo test test-slow test-2.20 test-generated test-sessions test-mutants test-thorough test-soak test-gpu test-tpu-check test-tpu lint

demo: $(VENV)/.installed
	$(BIN)/tpu-compat setup --contrib
	@set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	for backend in legacy modern; do \
	    $(BIN)/tpu-compat run --backend $$backend examples/quickstart.py --model_dir "$$scratch/$$backend"; \
	done; \
	$(BIN)/tpu-compat parity examples/quickstart.py --model_dir "$$scratch/parity"
	$(BIN)/tpu-compat port --out build/quickstart_port --overwrite examples/quickstart.py

test: $(VENV)/.test-tools $(if $(PYTHON37),.venv-tf1/.installed)
	$(BIN)/tpu-compat setup --contrib
	$(PYTEST) -m "$(MARKED)" $(TESTS)

test-slow: .venv-jax/.installed
	$(MAKE) test MARKED="slow and not thorough"

# The newest TensorFlow that reaches real TPUs.
test-2.20:
	$(MAKE) test VENV=.venv-2.20 PINS="'tensorflow==2.20.*' 'tf-keras==2.20.*'" \
	    TESTS="tests/test_contract.py tests/test_modern.py tests/test_tpu_strategy.py -k 'not bert and not resnet'"

test-generated: $(VENV)/.installed $(if $(PYTHON37),.venv-tf1/.installed)
	PYTHONPATH=tests scripts/offline $(BIN)/python -m generated run --count $(COUNT) --first $(FIRST) \
	    --backends $(SIDES) $(if $(TF1_PYTHON),--tf1 $(TF1_PYTHON))

test-sessions: COUNT = 200
test-sessions: $(VENV)/.installed $(if $(PYTHON37),.venv-tf1/.installed)
	PYTHONPATH=tests scripts/offline $(BIN)/python -m generated run --sessions --count $(COUNT) \
	    --first $(FIRST) --backends $(SIDES) $(if $(TF1_PYTHON),--tf1 $(TF1_PYTHON))

test-mutants: COUNT = 100
test-mutants: $(VENV)/.installed $(if $(PYTHON37),.venv-tf1/.installed)
	$(BIN)/tpu-compat setup --contrib
	PYTHONPATH=tests scripts/offline $(BIN)/python -m generated mutate --count $(COUNT) --first $(FIRST) \
	    $(if $(TF1_PYTHON),--tf1 $(TF1_PYTHON))

test-thorough: .venv-jax/.installed
	$(MAKE) test MARKED=thorough
	TPU_COMPAT_THOROUGH=1 $(PYTEST) tests/test_parity_faithful.py tests/test_random_models.py \
	    tests/compiler/test_compiler.py

test-soak: $(VENV)/.installed
	scripts/offline $(BIN)/python benchmarks/soak.py

# One process, since each would take the whole GPU.
test-gpu:
	$(MAKE) .venv-gpu/.test-tools VENV=.venv-gpu PINS="'tensorflow[and-cuda]'"
	.venv-gpu/bin/tpu-compat setup --contrib
	TPU_COMPAT_HAS_GPU=1 TF_FORCE_GPU_ALLOW_GROWTH=true scripts/offline .venv-gpu/bin/python -m pytest \
	    -m gpu tests/test_devices.py

test-tpu-check:
	$(MAKE) test MARKED= VENV=.venv-tpu-check PINS="-e '.[tpu-check]'" TESTS="-rP tests/test_tpu_strategy.py -k 'compiles or oversized'"

test-tpu:
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install -q tensorflow-tpu==2.20.0 libtpu==0.0.14 tensorflow-estimator==2.15.0 \
	    tf-slim==1.1.0 tensorboard rich jinja2 filelock platformdirs google-api-python-client oauth2client pytest
	.venv-tpu/bin/pip install -q --no-deps 'tf-keras==2.20.*' -e .
	TPU_COMPAT_HAS_TPU=1 TPU_NAME=local NEXT_PLUGGABLE_DEVICE_USE_C_API=true \
	    TF_PLUGGABLE_DEVICE_LIBRARY_PATH=$$(echo .venv-tpu/lib/*/site-packages/libtpu/libtpu.so) \
	    .venv-tpu/bin/python -m pytest -m tpu tests/test_replicas.py

# BENCH="--workloads mlp --rounds 1" takes a part.
bench: $(VENV)/.test-tools .venv-tf1/.installed
	.venv-tf1/bin/python -m pip install -q --no-deps $$(grep '^bert' tests/requirements-no-deps.txt)
	scripts/offline $(BIN)/python benchmarks/speed/run.py $(BENCH)

# mypy and import-linter cannot follow package_dir, so they are shown the package as it is installed.
lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R tpu_compat build/typed/ && cp -R legacy modern build/typed/tpu_compat/
	cd build/typed && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache --no-logo
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
	    --cache-dir ../../.mypy_cache -p tpu_compat
	cd build/typed && $(abspath $(BIN))/python ../../scripts/plant_imports.py

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.test-tools: $(VENV)/.installed tests/requirements-no-deps.txt
	$(BIN)/python -m pip install -q -e '.[test]' $(PINS)
	$(BIN)/python -m pip install -q --no-deps -r tests/requirements-no-deps.txt
	touch $@

# Ports are run here, on Keras without TensorFlow.
.venv-jax/.installed:
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python -m pip install -q keras jax
	touch $@

.venv-tf1/.installed:
	$(PYTHON37) -m venv .venv-tf1
	.venv-tf1/bin/python -m pip install -q --upgrade pip
	.venv-tf1/bin/python -m pip install -q tensorflow==1.15.5 'protobuf<3.21'
	touch $@
