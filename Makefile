PYTHON ?= python3

.PHONY: demo test test-oldest lint docs bench pictures
.PRECIOUS: .venv-%/ready

demo: .venv-estimators/ready
	@for case in svm dro ball dual_norm socp classifier wrong_optimal infeasible_portfolio; do \
		printf '\n== examples/%s.py\n' $$case; .venv-estimators/bin/python examples/$$case.py || exit 1; \
	done

test: .venv-test/ready
	.venv-test/bin/python -m pytest -q -n 2

# The tests that depend most on CVXPY, with the oldest CVXPY and SCS that pyproject.toml allows.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m pytest -q -n 2 tests/canonicalization tests/duality/test_catalogue.py \
		tests/solving/test_geometric.py tests/solving/test_solve.py

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy

docs: .venv-docs/ready
	.venv-docs/bin/python -m sphinx -q -W docs/api build/api

# DATA may name a directory of LIBSVM and CSV files to benchmark in addition to scikit-learn's data sets.
bench: .venv-bench/ready
	.venv-bench/bin/python examples/benchmarks/report.py docs $(if $(DATA),--data "$(DATA)")

pictures: .venv-peers/ready
	for script in $(filter-out %/figure_setup.py,$(wildcard examples/pictures/*.py)); do \
		.venv-peers/bin/python $$script docs/pictures || exit 1; \
	done

# One virtual environment for each extra in pyproject.toml.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[$*]"
	touch $@
