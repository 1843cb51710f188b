PYTHON ?= python3
BIN := .venv/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
OPEN_VULKAN := from tilewright.runtime.vulkan_adapter import open_adapter; open_adapter()

.PHONY: demo test lint vulkan-tools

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[cuda]'
	touch $@

.venv/test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@
