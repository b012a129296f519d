name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: | # The last is the default.
            3.11
            3.12
      - name: Make room for PyTorch and the CUDA compiler
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
