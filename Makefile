PYTHON ?= python3
PROFILE ?= $(or $(KVGATE_PROFILE),cpu)
KV ?= int4_kivi
ARGS ?=
BIN := .venv/bin
# The tests start Python many times, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gate test test-embedded test-vllm test-llamacpp test-install lint lint-workflows types

gate: .venv/installed
	$(BIN)/pytest -m needle --kv=$(KV) --kv-profile=$(PROFILE) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest tests -m "not (embedded or vllm or llamacpp or install)" -n 3 --dist worksteal $(ARGS)

test-embedded: .venv/installed-dev
	$(BIN)/pytest tests/test_real_embedded.py -m embedded $(ARGS)

test-vllm: .venv/installed-dev .venv-vllm/installed
	KVGATE_TEST_VLLM="$(CURDIR)/.venv-vllm/bin/vllm" $(BIN)/pytest tests/real_vllm $(ARGS)

test-llamacpp: .venv/installed-dev .venv-llamacpp/bin/llama-server
	KVGATE_TEST_LLAMACPP="$(CURDIR)/.venv-llamacpp/bin/llama-server" \
		$(BIN)/pytest tests/real_llamacpp $(ARGS)

test-install: .venv/installed-dev
	$(BIN)/pytest tests/installed $(ARGS)

lint-workflows: .venv-actionlint/bin/actionlint
	PATH="$(CURDIR)/.venv-actionlint/bin:$$PATH" actionlint kvgate/workflows/*.yml

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/installed-dev
	$(BIN)/mypy --strict kvgate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e ".[embedded]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e ".[embedded,mlx,dev]"
	touch $@

.venv-vllm/installed: scripts/build-vllm-env
	PYTHON=$(PYTHON) scripts/build-vllm-env .venv-vllm
	touch $@

.venv-llamacpp/bin/llama-server:
	micromamba create -q -y -p "$(CURDIR)/.venv-llamacpp" -c conda-forge "llama.cpp=*=cpu*"

.venv-actionlint/bin/actionlint:
	micromamba create -q -y -p "$(CURDIR)/.venv-actionlint" -c conda-forge actionlint
