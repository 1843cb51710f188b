PYTHON ?= python3
BIN := .venv/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
OPEN_VULKAN := from tilewright.runtime.vulkan_adapter import open_adapter; open_adapter()

.PHONY: demo test lint vulkan-tools test-avx2 test-arm64

demo: .venv/base
	$(BIN)/python examples/demo.py

test: lint vulkan-tools
	$(BIN)/pytest -q -n auto

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The Vulkan tests are never skipped. They need a driver, for which lavapipe will do, and spirv-val.
vulkan-tools: .venv/test
	@spirv-val --version >/dev/null 2>&1 && $(BIN)/python -c '$(OPEN_VULKAN)' 2>/dev/null || { \
		echo "Installing lavapipe and spirv-tools"; \
		$(APT) update && $(APT) install --no-install-recommends libvulkan1 mesa-vulkan-drivers spirv-tools; }

test-avx2: .venv/test
	$(BIN)/python suites/other_cpus.py cpu-avx2

test-arm64: .venv/test build/arm64/packages
	$(BIN)/python suites/other_cpus.py cpu-neon --emulated-root build/arm64

# Debian's Python for arm64, with what the runtime imports.
build/arm64/packages: | $(BIN)/python
	$(APT) update && $(APT) install --no-install-recommends qemu-user mmdebstrap
	rm -rf $(@D) && mkdir -p $(@D)
	mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(@D)
	$(BIN)/python -m pip install -q --target $@ --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 llvmlite ml_dtypes numpy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[cuda]'
	touch $@

.venv/test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@
