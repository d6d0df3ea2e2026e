PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint wheel-check bench bench-accuracy test-runner test-backends

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/xfm demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds and installs the wheel by itself, and runs it outside the checkout.
wheel-check:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PYTHON) -m venv "$$folder/venv"; "$$folder/venv/bin/pip" install --quiet --no-compile --constraint constraints.txt .; \
	cd "$$folder"; venv/bin/xfm demo; \
	venv/bin/xfm init xfm-demo/next-day.csv --label click > own.yaml; venv/bin/xfm run own.yaml

$(BIN)/fake-gcs-server: | install
	GOBIN=$(CURDIR)/$(BIN) go install github.com/fsouza/fake-gcs-server@v1.56.1

$(BIN)/prism: | install
	GOBIN=$(CURDIR)/$(BIN) go install github.com/apache/beam/sdks/v2/go/cmd/prism@v$$($(BIN)/python \
		-c "from importlib.metadata import version; print(version('apache-beam'))")

# Go builds Prism, and a GCS server.
test-runner: $(BIN)/prism $(BIN)/fake-gcs-server
	XFM_BEAM_ARGS="--direct_running_mode=multi_processing --direct_num_workers=2" \
		$(BIN)/pytest tests/test_preprocess.py -k portable_runner
	XFM_BEAM_ARGS="--runner=PrismRunner --prism_location=$(CURDIR)/$(BIN)/prism --environment_type=LOOPBACK" \
		$(BIN)/pytest tests/test_preprocess.py tests/test_runners.py tests/test_buckets.py -k "runner or buckets"

.venv-backends/installed: constraints.txt
	$(PYTHON) -m venv .venv-backends
	.venv-backends/bin/pip install --quiet --constraint $< keras jax torch pytest pyarrow pydantic pyyaml threadpoolctl
	touch $@

test-backends: .venv-backends/installed
	for backend in jax torch; do \
		KERAS_BACKEND=$$backend .venv-backends/bin/python -m pytest --noconftest tests/test_interactions.py || exit; \
	done

# xLearn is compiled on install, and needs cmake and a C++ compiler.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet setuptools wheel numpy
	USER=xfm .venv-peers/bin/pip install --quiet --requirement $<
	touch $@

bench: install .venv-peers/installed
	for name in speed threads shapes features ids scoring server workers; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

.venv-trees/installed: benchmarks/peers/accuracy-requirements.txt
	$(PYTHON) -m venv .venv-trees
	.venv-trees/bin/pip install --quiet --requirement $<
	touch $@

bench-accuracy: install .venv-trees/installed
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.recommending
	$(BIN)/python -m benchmarks.tradeoffs
	$(BIN)/python -m benchmarks.updates
