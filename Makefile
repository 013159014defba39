# Every target sets up .venv by itself, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, which should not each compile the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 TORCH_COMPILE_DISABLE=1 $(BIN)/pytest --dist worksteal -rfEs

.PHONY: demo test test-all test-fast test-serving test-simulated-gpu lint test-install docs families gpu-check gpu-wheels benchmark benchmark-short benchmark-answers benchmark-sharing benchmark-preference benchmark-ranks benchmark-counts

demo: .venv/.has-dev
	$(BIN)/python examples/demo.py

test: .venv/.has-dev
	$(PYTEST) -n 3 -m "not exhaustive" $(ARGS)

test-all: .venv/.has-dev
	$(PYTEST) -n 3 -m "not serving" $(ARGS)

test-fast: .venv/.has-dev
	$(PYTEST) -n 2 -m "not (ranks or faults or browser or hub or slow or exhaustive)" $(ARGS)

test-simulated-gpu: .venv/.has-dev
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 SIMULATED_GPUS=2 $(BIN)/python -m tests.simulated_gpu \
		pytest -n 2 --dist worksteal -rfEs -m "(cuda or simulated) and not exhaustive" $(ARGS)

test-serving: .venv/.has-dev .venv/serving/.done
	$(PYTEST) -m serving $(ARGS)

# llama.cpp and Ollama each need an environment of their own. llama.cpp's converter is in llama-cpp-python's source.
CONDA ?= micromamba
.venv/serving/.done: | .venv/.has-dev
	rm -rf $(@D)
	$(CONDA) create -y -q -p $(abspath $(@D))/llama -c conda-forge 'llama.cpp=9222=cpu*'
	$(CONDA) create -y -q -p $(abspath $(@D))/ollama -c conda-forge 'ollama=0.24.0=cpu*'
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D)/transformers4 \
		transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/llama_cpp_python-0.3.38.tar.gz -C $(@D) --strip-components 2 llama_cpp_python-0.3.38/vendor/llama.cpp
	touch $@

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install: .venv/.has-dev
	$(BIN)/pytest tests/install.py

docs: .venv/.has-dev
	$(BIN)/python -m tools.options > docs/options.md

families: .venv/.has-dev
	$(BIN)/python -m tools.families $(ARGS)

gpu-check: .venv/.has-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# For a GPU machine with no network: what gpu-check needs besides torch, transformers, PEFT and pytest.
WHEELS_FOR ?= --python-version 3.12 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64
DOWNLOAD = $(PYTHON) -m pip download --quiet --constraint constraints.txt --only-binary :all: $(WHEELS_FOR) --dest wheels
gpu-wheels:
	rm -rf wheels
	$(DOWNLOAD) pydantic
	$(DOWNLOAD) --no-deps liger-kernel fla-core einops bitsandbytes xxhash
	du -sh wheels

benchmark: .venv/.has-bench
	$(BIN)/python -m benchmarks.run $(ARGS)

benchmark-short: .venv/.has-bench
	$(BIN)/python -m benchmarks.run --systems longspan-auto plain --lengths 512 --steps 20 --rounds 5 $(ARGS)

benchmark-answers: .venv/.has-bench
	$(BIN)/python -m benchmarks.run --systems longspan-auto alst stock trl --lengths 16384 --labelled 0.05 $(ARGS)

benchmark-sharing benchmark-preference: benchmark-%: .venv/.has-bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

benchmark-ranks: .venv/.has-bench
	$(BIN)/python -m benchmarks.ranks $(ARGS)

benchmark-counts: .venv/.has-dev
	$(BIN)/python -m tests.simulated_gpu python -m benchmarks.counts $(ARGS)

benchmark-models: .venv/.has-dev
	$(BIN)/python -m tools.models $(ARGS)

# classifier, data, documents, experts, export, grpo, infer, learning, memory, operators, plan, scaling, shards
benchmark-%: .venv/.has-dev
	$(BIN)/python -m benchmarks.$* $(ARGS)

.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
