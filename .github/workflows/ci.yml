name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            requirements.txt
            pyproject.toml
      - run: bash .ci/run
        env:
          # The runner has no GPU, and torch's default build brings gigabytes of CUDA libraries.
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
