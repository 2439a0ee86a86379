# Each target builds the virtual environment that it needs.
PYTHON ?= python3
KERAS_BACKEND ?= tensorflow
BACKENDS := tensorflow jax torch

DEV := .venv
# KerasHub imports on Keras 3.15 only, so its tests and the benchmarks have an environment of their own.
HUB := .venv-keras315
FLOORS := .venv-floors
DEMO := .venv-$(KERAS_BACKEND)

# The backends run side by side, on one thread each.
PYTEST = KERAS_BACKEND=$* OMP_NUM_THREADS=1 $(1)/bin/python -m pytest -q -p no:cacheprovider $(ARGS)
SIDE_BY_SIDE = $(MAKE) --no-print-directory --keep-going --output-sync=target --jobs=3

.PHONY: demo test test-promises test-keras315 test-floors test-slow lint docs bench bench-jobs

demo: $(DEMO)/installed
	KERAS_BACKEND=$(KERAS_BACKEND) $(DEMO)/bin/python examples/pretrain_bert.py $(ARGS)

test: $(DEV)/installed
	@$(SIDE_BY_SIDE) $(BACKENDS:%=quick-%)

test-promises: $(DEV)/installed
	@$(SIDE_BY_SIDE) $(BACKENDS:%=promises-%)

test-keras315: $(HUB)/installed
	@$(SIDE_BY_SIDE) $(BACKENDS:%=keras315-%)

test-floors: $(FLOORS)/installed
	@$(SIDE_BY_SIDE) $(BACKENDS:%=floors-%)

test-slow: $(HUB)/installed
	@$(SIDE_BY_SIDE) $(BACKENDS:%=slow-%)

quick-%: $(DEV)/installed
	$(call PYTEST,$(DEV))

promises-%: $(DEV)/installed
	SEQLAB_OPTIMIZE=1 $(call PYTEST,$(DEV)) -m promise

floors-%: $(FLOORS)/installed
	$(call PYTEST,$(FLOORS))

# The contract's costliest tests always run on the newest Keras, and on Keras 3.15 with the slow ones.
COSTLY := another_backend or mixed_precision or the_plain_loop

# This run also has the recurrent kernels off, so that the contract is checked with and without them.
keras315-%: $(HUB)/installed
	SEQLAB_KERNELS=0 $(call PYTEST,$(HUB)) -m "(contract or keras_hub) and not slow" -k "not ($(COSTLY))"

slow-%: $(HUB)/installed
	$(call PYTEST,$(DEV)) -m slow
	SEQLAB_KERNELS=0 $(call PYTEST,$(HUB)) -m "contract and not slow" -k "$(COSTLY)"
	$(call PYTEST,$(HUB)) tests/compatibility/test_stored.py

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-cache --no-logo

docs: $(DEV)/installed
	$(DEV)/bin/mkdocs build

# A full run, which needs SEQLAB_DATA, writes docs/benchmark-results.md and docs/images/speed.png.
bench: $(HUB)/installed
	$(HUB)/bin/python -m benchmarks.run $(ARGS)

# Only the comparisons with `transformers` and `sentence-transformers` on a published model.
bench-jobs: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.jobs $(ARGS)

# Most of the frameworks' modules are never imported, so Python compiles each on first use and keeps it.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(@D)/bin/python -m pip install --quiet --no-compile
PACKAGES = $$($(1)/bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --upgrade --no-deps keras
	touch $@

# It holds only what differs, and finds the rest in the other environment.
$(HUB)/installed: $(DEV)/installed
	$(PYTHON) -m venv $(@D)
	echo "$(call PACKAGES,$(DEV))" > "$(call PACKAGES,$(@D))/dev.pth"
	$(INSTALL) --editable ".[keras-nlp]" keras==3.15.1
	touch $@

# Every `>=` in pyproject.toml becomes `==`.
$(FLOORS)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -oE '"[a-z0-9_-]+>=[0-9.]+' $< | sed 's/"//; s/>=/==/' > $(@D)/floors.txt
	$(INSTALL) --constraint $(@D)/floors.txt --editable ".[jax,torch,bleu,fast,images,ngrams,onnx,plots]" \
		ai-edge-litert hypothesis pytest sentence-transformers transformers
	touch $@

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --editable ".[$*,fast,plots]" $(if $(filter torch,$*),torch==2.13.0)
	touch $@
