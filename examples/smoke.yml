# Copy this to .github/workflows/smoke.yml, and put your fork's name in the last line.
name: Smoke run
on: [push, pull_request]
permissions:
  contents: read
jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # The runner has no GPU, and torch's default build brings gigabytes of CUDA libraries.
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      # In a repository that holds only your fork: pip install "recurrent-rl-scripts[audit] @ git+URL_OF_THIS_PROJECT"
      - run: pip install ".[audit]"
      - run: recurrent-rl-smoke my_fork.py
