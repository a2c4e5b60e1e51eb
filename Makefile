# Every target does its own set-up: see scripts/environment.py.
#   PYTHON   the interpreter whose torch is used
#   ARGS     passed on to the demo, pytest or the benchmark
#   EXTRAS   more of pyproject.toml's extras to install, such as `models`
PYTHON ?= python3
SANITIZERS ?= memcheck racecheck initcheck synccheck

# $(call python,EXTRAS): runs a Python that has those extras.
python = python="$$($(PYTHON) scripts/environment.py $(1) $(EXTRAS))" && "$$python"
NATIVE_SOURCES = $(shell find csrc tests -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')

.PHONY: help demo build wheel test oldest bench lint format sanitize installation portability clean

help: ## List these targets
	@awk -F':.*## ' '/^[a-z]+:.*## / { printf "%-13s %s\n", $$1, $$2 }' Makefile

demo: ## Train a transformer and decode an image, as they are and after `fuse`
	@$(call python) -m examples.train_transformer $(ARGS)
	@$(call python) -m examples.decode_images $(ARGS)

# pip's ninja goes first: another version would not reuse the objects of `pip install .`.
build: ## Compile the extension into fusednorm/
	@echo "Building the extension: a few minutes the first time"
	@mkdir -p build && python="$$($(PYTHON) scripts/environment.py $(EXTRAS))" \
	  && if PATH="$$(dirname "$$python"):$$PATH" "$$python" setup.py build_ext --inplace >build/build.log 2>&1; \
	  then grep '^fusednorm:' build/build.log; else cat build/build.log; exit 1; fi

wheel: ## Build a wheel in dist/, for this torch and TORCH_CUDA_ARCH_LIST
	@rm -rf build/wheel && mkdir -p build/wheel dist
	@echo "Building the wheel: a few minutes for each architecture"
	@$(call python) -m pip wheel --verbose --no-deps --wheel-dir build/wheel . >build/wheel.log 2>&1 \
	  || { cat build/wheel.log; exit 1; }
	@grep '^ *fusednorm: ' build/wheel.log | tail -n 1
	@mv -v build/wheel/*linux*.whl dist/ 2>/dev/null || { echo "The wheel has no kernels"; exit 1; }

test: build ## Run the tests, on the GPU or else on the CPU emulator
	@export OMP_NUM_THREADS=1; $(call python,test) -m pytest -n auto --maxprocesses 12 --dist worksteal $(ARGS)

# It has an environment of its own, and runs on the emulator even beside a GPU.
oldest: ## Run the tests of the Python layer on the oldest torch that is supported
	@python="$$($(PYTHON) scripts/environment.py --oldest test)" && CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 \
	  "$$python" -m pytest -n auto --maxprocesses 12 --dist worksteal --sample integration \
	    tests/integration tests/compat tests/stored tests/patch tests/fuse tests/recompute $(ARGS)

bench: ## Race the kernels against their peers, and plot the results (needs a GPU)
	@$(call python,bench) -m benchmarks.compare $(ARGS)
	@$(if $(ARGS),true,$(call python,bench) -m benchmarks.latency)

lint: ## Check style and types
	@$(call python,lint) -m ruff check .
	@$(call python,lint) -m ruff format --check .
	@$(call python,lint) -m mypy
	@$(call python,lint) -c 'import clang_format as tool; tool.clang_format()' --dry-run --Werror $(NATIVE_SOURCES)

format: ## Reformat Python and C++
	@$(call python,lint) -m ruff format .
	@$(call python,lint) -c 'import clang_format as tool; tool.clang_format()' -i $(NATIVE_SOURCES)

# The extension is loaded first, so that a build at first use does not run under the sanitizer.
# Without torch's caching allocator each tensor is its own allocation, and an overrun shows.
sanitize: ## Run compute-sanitizer's four tools over every kernel family (needs a GPU)
	@$(call python,test) -c 'import sys, fusednorm; \
	  sys.exit(0 if fusednorm.is_available() else "The kernels cannot run here: see python -m fusednorm")' \
	&& failed= && for tool in $(SANITIZERS); do \
	  echo "== $$tool"; \
	  FUSEDNORM_STRICT=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	    --error-exitcode 1 "$$python" -m tests.kernels.sanitize $(ARGS) || failed="$$failed $$tool"; \
	done && if [ -n "$$failed" ]; then echo "Failed:$$failed"; exit 1; fi

installation: ## Run `pip install .` into build/site, and load the extension from there
	@rm -rf build/site
	@$(call python) -m pip install --quiet --no-deps --target build/site .
	@$(call python) -c 'import os; os.chdir("build/site"); from fusednorm._build import extension; \
	  status = extension.prebuilt_status(); print(status); assert status.startswith(os.getcwd())'

# bf16 goes to the architecture that has no instructions for it, and the mixed format, which has
# every variant, to the one with the fewest features of those that copy asynchronously.
portability: export TORCH_CUDA_ARCH_LIST = 9.0
portability: installation ## Compile for sm_75, sm_80 and sm_120, and search sm_90's machine code
	@$(call python) -m scripts.check_machine_code build/site/fusednorm/_C.*.so
	@$(call python) -m scripts.compile_kernels float16:120 mixed:80 bfloat16:75

clean: ## Remove everything built, virtual environments included
	rm -rf build dist fusednorm.egg-info fusednorm/_C.*
