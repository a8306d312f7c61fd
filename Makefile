PYTHON ?= python3
VENV ?= .venv
# Further requirements for $(VENV), such as another TensorFlow.
PINS ?=
TESTS ?= tests
BIN = $(VENV)/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test lint

demo: $(VENV)/.installed
	@set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	for backend in legacy modern; do \
	    $(BIN)/tpu-compat run --backend $$backend examples/quickstart.py --model_dir "$$scratch/$$backend"; \
	done; \
	$(BIN)/tpu-compat parity examples/quickstart.py --model_dir "$$scratch/parity"

test: $(VENV)/.test-tools
	scripts/offline $(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS)

# mypy cannot follow package_dir, so it is shown the package as it is installed.
lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R tpu_compat build/typed/ && cp -R legacy modern build/typed/tpu_compat/
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
	    --cache-dir ../../.mypy_cache -p tpu_compat

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.test-tools: $(VENV)/.installed tests/requirements-no-deps.txt
	$(BIN)/python -m pip install -q -e '.[test]' $(PINS)
	$(BIN)/python -m pip install -q --no-deps -r tests/requirements-no-deps.txt
	touch $@
