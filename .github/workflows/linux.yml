name: Linux

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          # mlx-lm needs Python 3.11, so the oldest version skips its tests.
          - python: "3.10"
            command: make test
          - python: "3.14"
            command: make test
          # NumPy's types differ between its releases, and ours are checked with the one for 3.11.
          - python: "3.11"
            command: make lint
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
