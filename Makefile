BIN := .venv/bin
INSTALLED := .venv/.installed-dev

.PHONY: run test databases params

# The quick suite's training report, in results/. params.yaml and dvc.lock are left as they are.
run: .venv/.installed-pipeline
	$(BIN)/python -m stages.scratch suite=quick 'modes=[train]' solver.timeout=1 profile.repeats=1 verify.max_bytes=128MiB \
		'compare.models=[]'

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# All of PyTorch's own samples of operators, modules and optimizers, planned beside eager.
databases: $(INSTALLED)
	$(BIN)/python -m tests.databases

# After any edit in conf/.
params: .venv/.installed-pipeline
	$(BIN)/python -m stages.compose

# The name ends with the extra to install.
.venv/.installed-%: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -e ".[$*]"
	touch $@
