PYTHON ?= python3
VENV ?= .venv
ENGINE ?= fsdp
WORKERS ?= 2
PYTEST = pytest --numprocesses $(WORKERS) --dist worksteal
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-slow test-all lint bench test-gpu bench-gpu publish-gpu

demo: $(VENV)/installed-demo $(addprefix $(VENV)/installed-,$(filter deepspeed fairscale,$(ENGINE)))
	shardwright launch --nproc "$$(python -c 'import torch; print(min(torch.accelerator.device_count(), 2) or 2)')" \
		--engine $(ENGINE) examples/demo.py

test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed
	$(PYTEST) -m "slow and not variant" $(ARGS)
	$(PYTEST) -m variant $(ARGS)

test-all: $(VENV)/installed
	$(PYTEST)

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

bench: $(VENV)/installed
	python -m benchmarks

# These install nothing and need no network: they use the environment that is there.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest --real-devices $(if $(PART),--part=$(PART)) $(if $(RESULTS),--results=$(RESULTS)) $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(ARGS)

publish-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu.publish

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# One extra of pyproject.toml, with a stamp of its own.
$(VENV)/installed-%: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
