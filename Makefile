# `make test` and `make demo` set up .venv by themselves. PYTHON=python uses the environment that you are in.
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/%,$(PYTHON)),.venv/ready)
OLDEST := .venv/oldest

.PHONY: test lint demo bench gpu-check

test: $(ENVIRONMENT) $(OLDEST)/ready
	$(PYTHON) -m pytest -q
	PYTHONPATH=$(OLDEST) $(PYTHON) -m pytest -q -m "not hub" tests/patch tests/generation tests/integrations/test_placement.py

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

demo: $(ENVIRONMENT)
	$(PYTHON) -m examples.demo

# DATA is a folder of JSON Lines files: see docs/benchmarks.md.
bench: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks configs/benchmarks/cpu.yaml $(if $(DATA),--data $(DATA))

# It installs nothing, so that it runs offline, on the torch that is there.
gpu-check: PYTHON = python
gpu-check:
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q -m cuda tests/kernels tests/tensor tests/attention tests/data tests/generation
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks configs/benchmarks/gpu.yaml
	$(PYTHON) -m benchmarks.tensor --device cuda --quick

.venv/ready: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -c constraints.txt torch
	.venv/bin/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(OLDEST)/ready: constraints.txt $(ENVIRONMENT)
	rm -rf $(OLDEST)
	$(PYTHON) -m pip install -q --no-deps --target $(OLDEST) $$(sed -n 's/^# oldest: //p' constraints.txt)
	touch $@
