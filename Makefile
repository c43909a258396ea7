PYTHON ?= python3
BIN := .venv/bin

# Without a bytecode cache every vLLM process takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup lint check test test-images demo images

setup: .venv/installed

.venv/vllm-installed: images/cpu/install_vllm.py
	$(PYTHON) -m venv .venv
	$(BIN)/python images/cpu/install_vllm.py
	touch $@

.venv/installed: .venv/vllm-installed pyproject.toml images/plugin/pyproject.toml
	$(BIN)/pip install --quiet --no-warn-conflicts -e '.[dev,sandbox]' -e 'images/plugin[nixl]'
	touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -m 'not model and not cluster and not slow and not gpu'

test: lint
	$(BIN)/pytest

# Builds the operator and cpu images with buildah, and serves a model from them in the sandbox.
test-images: setup
	$(BIN)/pytest --capture=no --timeout=3600 tests/e2e/built_images.py

demo: setup
	@$(BIN)/afd sandbox demo -f examples/granite-cpu.yaml

# make images REGISTRY=example.com/team [IMAGES="operator cuda"] [PUSH=1] [BASE_IMAGE_cuda=...]
IMAGES ?= operator cuda ascend cpu
TAG ?= $(shell sed -n 's/^appVersion: //p' charts/afd-operator/Chart.yaml)
# The docker client is often there with no engine behind it.
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || command -v buildah)

images: $(IMAGES:%=image-%)

image-%: images/%/Dockerfile
	$(if $(REGISTRY),,$(error REGISTRY is not set; use: make images REGISTRY=example.com/team))
	$(if $(BUILDER),,$(error Building needs a running docker, or buildah))
	$(BUILDER) build --file $< --tag $(REGISTRY:/=)/afd-$*:$(TAG) \
		$(addprefix --build-arg BASE_IMAGE=,$(BASE_IMAGE_$*)) $(BUILD_FLAGS) .
	$(if $(filter-out 0,$(PUSH)),$(BUILDER) push $(REGISTRY:/=)/afd-$*:$(TAG))
