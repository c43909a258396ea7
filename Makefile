PYTHON ?= python3
BIN := .venv/bin
BIN_035 := .venv-0.35/bin
SITE := -c 'import site; print(site.getsitepackages()[0])'

# Without a bytecode cache every vLLM process takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

PYTEST_035 := PATH="$(CURDIR)/$(BIN_035):$$PATH" python -m pytest
SPLIT := tests/plugin/test_families.py::test_a_split_model_answers_as_the_unsplit_one
FEW_ON_035 := tests/plugin/test_vllm_compat.py tests/plugin/test_cpu_sampling.py \
	'$(SPLIT)[deepseek_v3-gate-ffn-2x1]' '$(SPLIT)[olmoe-async-3x1]'
# On 0.35, Ascend is refused, and vLLM's CPU runner has no drafts and cannot run Kimi.
# The test_they_agree tests have vLLM configure every accelerator as a CPU, with the same limits.
ONLY_ON_030 := $(wildcard tests/plugin/test_ascend_*.py tests/plugin/test_draft*.py) \
	tests/plugin/test_refused_first.py::test_they_agree \
	tests/plugin/test_fetch_roles.py::test_a_draft_adds_only_its_own_layer \
	tests/plugin/test_blocks.py::test_a_sum_for_other_settings_does_not_refuse_a_block

.PHONY: setup setup-0.35 lint check test test-long test-0.35 test-nixl-1.4 census test-images demo images

setup: .venv/installed

.venv/vllm-installed: images/cpu/install_vllm.py
	$(PYTHON) -m venv .venv
	$(BIN)/python images/cpu/install_vllm.py
	touch $@

.venv/installed: .venv/vllm-installed pyproject.toml images/plugin/pyproject.toml
	$(BIN)/pip install --quiet --no-warn-conflicts -e '.[dev,sandbox]' -e 'images/plugin[nixl]'
	touch $@

setup-0.35: .venv-0.35/installed

# It holds only what differs from .venv, and finds the rest there, torch included.
.venv-0.35/installed: .venv/installed
	$(BIN)/python -m venv .venv-0.35
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(BIN_035)/python $(SITE))/shared.pth"
	$(BIN_035)/python images/cpu/install_vllm.py 0.35.0
	$(BIN_035)/pip install --quiet --no-deps -e . -e images/plugin
	touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -m 'not model and not cluster and not slow and not long and not gpu'

test: lint setup-0.35
	$(BIN)/pytest -m 'not long'
	$(PYTEST_035) $(FEW_ON_035)

# The scenarios that would take `make test` over 40 minutes.
test-long: setup
	$(BIN)/pytest -m long

# The model tests on vLLM 0.35, of which `make test` runs a few.
test-0.35: setup-0.35
	$(PYTEST_035) -m 'model and not cluster' tests/plugin $(addprefix --deselect=,$(ONLY_ON_030))

# The links on the NIXL that vLLM's CUDA image brings.
test-nixl-1.4: setup
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/nixl-1.4 nixl-cu13==1.4.1
	PYTHONPATH=$(CURDIR)/.venv/nixl-1.4 $(BIN)/pytest -m 'not model' \
		$(addprefix tests/plugin/test_,connectors.py mailbox.py order.py paths.py)

# make census [MODELS="Qwen3MoeForCausalLM ..."]
census: setup
	PYTHONPATH=tests $(BIN)/python -m census $(MODELS)

# Builds the operator, cpu and cuda images with buildah, and serves a model from the first two.
test-images: setup
	$(BIN)/pytest --capture=no --timeout=3600 tests/e2e/built_images.py

demo: setup
	@$(BIN)/afd sandbox demo -f examples/granite-cpu.yaml

# make images REGISTRY=example.com/team [IMAGES="operator cuda"] [PUSH=1] [BASE_IMAGE_cuda=...]
# VLLM_VERSION=0.35.0 chooses the release in the cuda and cpu images.
IMAGES ?= operator cuda ascend cpu
TAG ?= $(shell sed -n 's/^appVersion: //p' charts/afd-operator/Chart.yaml)
# The docker client is often there with no engine behind it.
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || command -v buildah)

images: $(IMAGES:%=image-%)

image-%: images/%/Dockerfile
	$(if $(REGISTRY),,$(error REGISTRY is not set; use: make images REGISTRY=example.com/team))
	$(if $(BUILDER),,$(error Building needs a running docker, or buildah))
	$(if $(and $(filter ascend,$*),$(filter-out 0.30.0,$(VLLM_VERSION))),\
		$(error The ascend image needs vLLM 0.30.0; use: IMAGES="operator cuda cpu"))
	$(BUILDER) build --file $< --tag $(REGISTRY:/=)/afd-$*:$(TAG) \
		$(addprefix --build-arg BASE_IMAGE=,$(BASE_IMAGE_$*)) \
		$(if $(filter cpu cuda,$*),$(addprefix --build-arg VLLM_VERSION=,$(VLLM_VERSION))) \
		$(BUILD_FLAGS) .
	$(if $(filter-out 0,$(PUSH)),$(BUILDER) push $(REGISTRY:/=)/afd-$*:$(TAG))
