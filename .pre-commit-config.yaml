# The checkers that CI runs, at the versions in .ci/constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        files: \.(py|ipynb|toml)$
        pass_filenames: false
