# Each target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
LOOK ?= light
PORT ?= 8000
WORKERS ?= 2
SEED ?= 1
SEEDS ?= 20
WORK ?= work
OUT ?= _build/class-$(SEED)

.PHONY: book site read page try lab copies edit students mark sweep study test check lint
.PRECIOUS: .venv/.%

book: .venv/.book  # render the book into _build/html
	$(BIN)/python book/glue/build.py

site: .venv/.read book  # the same, with the Python that its Run buttons need
	$(BIN)/python book/glue/runtime.py _build/html

read: .venv/.read book  # that site, served on this machine: make read PORT=8000
	$(BIN)/python book/glue/runtime.py _build/html --serve $(PORT)

page: $(if $(wildcard $(BIN)/playwright),,.venv/.test)  # render and photograph one page: make page P=arbitration LOOK="dark phone"
	@$(BIN)/python book/glue/build.py $(or $(P),$(error Name a page: make page P=arbitration)) --look $(LOOK)

try: .venv/.test  # one chapter's exercises, other parameters and student copy: make try P=arbitration
	$(BIN)/pytest -q --tb=short tests/test_book.py tests/test_notebooks.py -k "[$(P)] and not site and not sliders"

lab: .venv/.lab  # open your own copies of the chapters, in work/, in JupyterLab
	JUPYTER_CONFIG_PATH="$(CURDIR)/book/lab" $(BIN)/python book/glue/lab.py "$(WORK)" $(ARGS)

copies: .venv/.lab  # make all of those copies now, for another editor
	$(BIN)/python book/glue/lab.py "$(WORK)" --fill

edit: .venv/.lab  # for authors: open the chapters' source, solutions and all, in JupyterLab
	JUPYTER_CONFIG_PATH="$(CURDIR)/book/lab" $(BIN)/jupyter lab notebooks $(ARGS)

students: .venv/.book  # student copies and their answer key: make students SEED=7 [P=arbitration]
	$(BIN)/python book/glue/students.py $(P) --seed $(SEED) --out "$(OUT)"

mark: .venv/.book  # a table of marks for a folder of returned notebooks: make mark IN=returned SEED=7
	$(BIN)/python book/glue/mark.py "$(or $(IN),$(error Name the folder: make mark IN=returned SEED=7))" \
		--seed $(if $(filter file,$(origin SEED)),$(error Give the class's seed: make mark IN=returned SEED=7),$(SEED)) $(ARGS)

sweep: .venv/.book  # every chapter at its ranges' ends and on many seeds: make sweep [P=arbitration]
	$(BIN)/python book/glue/sweep.py $(P) --seeds $(SEEDS) $(ARGS)

study: .venv/.book  # measure the answer's sizes again, and rewrite their tables in data/
	$(BIN)/python benchmarks/study.py $(ARGS)

test: .venv/.test  # the quick tests
	$(BIN)/pytest -m "not slow" $(ARGS)

check: .venv/.test  # the slow tests, which need Chromium: make check ARGS="-k arbitration"
	$(BIN)/pytest -m slow -n $(WORKERS) --dist loadfile $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy tickcap

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	@$(PYTHON) -c 'import platform as p, sys; sys.exit((p.system(), p.machine()) == ("Darwin", "x86_64") and "Numba has no build for an Intel Mac, so the pins do not install here: use Linux, in a container if need be.")'
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[$*]"
	@touch $@
