PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-lowest lint

demo: .venv/ready
	$(BIN)/bigface demo

test: lint
	$(BIN)/pytest

# One or two files for each layer, which need no server, cluster or real data.
QUICK_TESTS := tests/linalg tests/search/test_search.py tests/execution/test_labels.py tests/storage/test_storage.py \
	tests/photos/test_features.py tests/dataset/test_file_matching.py tests/ingestion/readers/test_reader_registry.py \
	tests/estimators/test_algebraic_identities.py tests/recognition/test_stored_models.py \
	tests/jobs/test_error_formatting.py tests/integration/test_snapshots.py

test-quick: .venv/ready
	$(BIN)/pytest -k "not s3" $(QUICK_TESTS)

# The tests with the lowest declared version of each dependency. TESTS selects some of them.
test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest $(TESTS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/print_lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev]"
	touch $@
