# Each target installs what it needs into a virtual environment, the first time it runs.
#
#   make test ARGS="-x -k resume"     pass arguments on to pytest, the example or the benchmark
#   make test TESTS=tests/fork        run some test files only
#   make test RUN_SLOW=1              run both tiers
#   make test WORKERS=0               run one case at a time, in pytest's own process
#   make test TORCH="torch==2.9.1"    install another torch; pip's options, such as --index-url, can follow
#   make test PYTHON=python           use an environment of your own, and install nothing into it

VENV ?= .venv
XLA_VENV ?= .venv-xla
NEWEST_VENV ?= .venv-newest
TORCH ?= torch==2.13.0
OLDEST_DEEPSPEED = build/deepspeed-oldest
SYSTEM_PYTHON ?= python3
# One for each core, up to 4. With GPUs, tests/state_dict/conftest.py runs one case at a time.
WORKERS ?= auto

TESTS = tests/state_dict tests/fork
XLA_TESTS = $(wildcard tests/state_dict/*/test_*xla*.py)
# Their quick cases run beside XLA's, as the check on an older torch.
OLDER_TORCH_TESTS = $(addprefix tests/state_dict/engines/,test_resume.py test_fsdp2.py)
# Those of Accelerate's tests that cover the patched files.
QUICK_UPSTREAM_TESTS = $(addprefix tests/,test_accelerator.py test_data_loader.py test_imports.py \
	test_optimizer.py test_state_checkpointing.py test_utils.py)
# ruff passes over these in a folder, because git ignores them.
PATCHED = $(patsubst patches/%.patch,src/accelerate/%,$(shell find patches -name '*.patch'))
OURS = setup.py tools first_pull_request $(wildcard src/accelerate/state_dict src/accelerate/data_loader_state tests examples benchmarks)

ifeq ($(origin PYTHON),command line)
override PYTHON := $(or $(abspath $(shell command -v $(PYTHON))),$(error $(PYTHON) was not found))
SYSTEM_PYTHON = $(PYTHON)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
needs = assemble
else
PYTHON = $(abspath $(VENV))/bin/python
needs = assemble $(addprefix $(VENV)/.has-,fork $(1))
endif
# DeepSpeed looks for `ninja` on the path, and Accelerate's tests for `accelerate`.
IN_VENV = PATH="$(dir $(PYTHON)):$$PATH"
RUN = $(IN_VENV) $(PYTHON)
TOOLS = $(SYSTEM_PYTHON) -m tools
# This scheduler keeps neighbouring cases on one worker, where they can share what they have cached.
IN_WORKERS = -n $(WORKERS) --maxprocesses 4 --dist worksteal

.PHONY: example test test-slow test-xla test-oldest-deepspeed test-newest test-upstream test-upstream-quick test-series \
	coverage deepspeed-ops benchmark quality style docs assemble refresh pin series download
.PHONY: first-pull-request test-first-pull-request test-first-pull-request-quick
.NOTPARALLEL:

# Train on two processes, stop, resume, and compare with an uninterrupted run.
example: $(call needs,example)
	$(RUN) examples/state_dict/stop_and_resume.py $(ARGS)

# The quick tier: every engine and every feature once.
test: $(call needs,test deepspeed)
	$(RUN) -m pytest $(IN_WORKERS) $(TESTS) $(ARGS)

# The rest: the tests with `@slow`. The first run compiles DeepSpeed's optimizers and downloads a model.
test-slow: $(call needs,test deepspeed)
	RUN_SLOW=1 $(RUN) -m pytest -m slow $(IN_WORKERS) $(TESTS) $(ARGS)

# Compile DeepSpeed's optimizers ahead of the slow tier, which would otherwise do so when it first needs them.
deepspeed-ops: $(call needs,test deepspeed)
	cd tests && RUN_SLOW=1 $(RUN) -c \
		'from state_dict.engines.deepspeed.setups import build_op; build_op("FusedAdam"); build_op("CPUAdam")'

# Run both tiers, and report the lines and branches of our source that they miss.
coverage: $(call needs,test deepspeed coverage)
	rm -rf build/coverage
	RUN_SLOW=1 $(RUN) -m coverage run -m pytest $(IN_WORKERS) $(TESTS) $(ARGS)
	$(RUN) -m coverage combine --quiet
	$(RUN) -m coverage report --skip-covered --show-missing
	$(RUN) -m coverage json --quiet -o - | grep -oE '"(num|covered)_branches": [0-9]+' | tail -n 2

test-xla: assemble $(XLA_VENV)/.has-xla
	RUN_SLOW=1 PATH="$(abspath $(XLA_VENV))/bin:$$PATH" python -m pytest $(XLA_TESTS) $(ARGS)
	PATH="$(abspath $(XLA_VENV))/bin:$$PATH" python -m pytest $(OLDER_TORCH_TESTS) $(ARGS)

test-oldest-deepspeed: $(call needs,test deepspeed) $(OLDEST_DEEPSPEED)/.installed
	RUN_SLOW=1 PYTHONPATH="$(abspath $(OLDEST_DEEPSPEED))$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(RUN) -m pytest tests/state_dict/engines/deepspeed/test_releases.py $(ARGS)

# The quick tier on the newest release of everything, as a new user gets it. Each run upgrades, which uv does quickly.
test-newest: NEWEST = $(abspath $(NEWEST_VENV))/bin/python
test-newest: assemble $(NEWEST_VENV)/pyvenv.cfg
	$(NEWEST) -m pip install --upgrade uv
	sed -e '/^-r/d' -e 's/==.*//' requirements/example.txt requirements/test.txt > $(NEWEST_VENV)/unpinned.txt
	$(NEWEST) -m uv pip install --upgrade --editable . -r $(NEWEST_VENV)/unpinned.txt
	DS_ACCELERATOR=cpu $(NEWEST) -m uv pip install --upgrade-package deepspeed --no-build-isolation deepspeed
	$(MAKE) test PYTHON=$(NEWEST)

# Run Accelerate's own tests on stock and on the fork, and fail on any difference.
test-upstream: $(call needs,test)
	$(RUN) -m tools compare -- tests $(ARGS)

test-upstream-quick: $(call needs,test)
	$(RUN) -m tools compare -- $(QUICK_UPSTREAM_TESTS) $(ARGS)

# Apply the series to the release. After each patch, run its own quick tests and the first pull request's.
test-series: $(call needs,test deepspeed) series
	$(RUN) -m tools test-series -- $(IN_WORKERS) $(ARGS)

# Apply the first pull request to the release, and run Accelerate's quality rules and the patches' own tests there.
test-first-pull-request-quick: $(call needs,test quality)
	$(RUN) -m tools test-first-pull-request -- $(ARGS)

# Also run Accelerate's tests for the files that it touches, and fail on any difference from stock.
test-first-pull-request: test-first-pull-request-quick
	$(RUN) -m tools compare-first-pull-request -- $(QUICK_UPSTREAM_TESTS) tests/test_dataclasses.py tests/test_scheduler.py

benchmark: $(call needs,test deepspeed benchmark)
	$(RUN) benchmarks/state_dict/run.py --stock "$$($(TOOLS) download | head -n 1)" $(ARGS)

quality: $(call needs,quality)
	$(RUN) -m ruff check $(OURS) $(PATCHED)
	$(RUN) -m ruff format --check $(OURS) $(PATCHED)
	$(RUN) -m mypy

style: $(call needs,quality)
	$(RUN) -m ruff check --fix $(OURS) $(PATCHED)
	$(RUN) -m ruff format $(OURS) $(PATCHED)

docs: $(call needs,docs)
	$(TOOLS) stage-docs build/docs/source
	$(IN_VENV) doc-builder build accelerate build/docs/source --build_dir build/docs --clean

# Bring src/accelerate up to date with the pin and the patches. Edits are kept.
assemble:
	@$(TOOLS) assemble

# Rewrite the patches from the edited files, or only some: FILES="accelerator.py utils/__init__.py".
refresh:
	@$(TOOLS) refresh $(FILES)

# Move to another release of Accelerate: VERSION=1.17.0.
pin:
	@$(TOOLS) pin $(VERSION)

# Write patches for `git am` and a cover letter to build/series. UPSTREAM=<a clone of Accelerate> adds our pages to
# the docs' table of contents, which is not in the release.
series:
	@$(TOOLS) series $(UPSTREAM)

# Write the first pull request to build/first-pull-request, as patches for `git am` and as a tree that has them.
first-pull-request:
	@$(TOOLS) first-pull-request

# Fetch the release into .upstream. With that folder, PYTHON=... works on a machine without a package index.
download:
	@$(TOOLS) download

$(VENV)/pyvenv.cfg $(XLA_VENV)/pyvenv.cfg $(NEWEST_VENV)/pyvenv.cfg:
	$(SYSTEM_PYTHON) -m venv $(@D)

# Named after TORCH, so that another value installs again.
HAS_TORCH = $(VENV)/.has-torch-$(firstword $(shell echo '$(TORCH)' | cksum))

$(HAS_TORCH): | $(VENV)/pyvenv.cfg
	rm -f $(VENV)/.has-torch-*
	$(PYTHON) -m pip install $(patsubst %,'%',$(TORCH))
	touch $@

$(VENV)/.has-fork: $(HAS_TORCH) setup.py patches/pin.txt
	$(PYTHON) -m pip install -e .
	touch $@

# DeepSpeed's build imports torch. With DS_ACCELERATOR=cpu it does not ask for the CUDA toolkit.
$(VENV)/.has-deepspeed: requirements/deepspeed.txt | $(VENV)/.has-test
	DS_ACCELERATOR=cpu $(PYTHON) -m pip install --no-build-isolation -r $<
	touch $@

# In a folder of its own, which goes ahead of the environment on the path.
$(OLDEST_DEEPSPEED)/.installed: requirements/deepspeed-oldest.txt | $(call needs,test deepspeed)
	rm -rf $(@D)
	DS_ACCELERATOR=cpu $(PYTHON) -m pip install --no-build-isolation --no-deps --target $(@D) -r $<
	touch $@

$(VENV)/.has-test: requirements/example.txt

$(VENV)/.has-%: requirements/%.txt | $(VENV)/.has-fork
	$(PYTHON) -m pip install -r $<
	touch $@

$(XLA_VENV)/.has-xla: requirements/xla.txt setup.py patches/pin.txt | $(XLA_VENV)/pyvenv.cfg
	$(XLA_VENV)/bin/python -m pip install -r $< -e .
	touch $@
