# A failure here warns that the next release of a dependency needs work before its bound is raised.
name: Newest MLX and mlx-lm

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install past the bounds of pyproject.toml
        run: |
          make .venv/with-test
          .venv/bin/python -m pip install --upgrade "mlx[cpu]" mlx-lm
      - run: make test
