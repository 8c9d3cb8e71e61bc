# This job shows whether Apple's compiler takes our kernels, and whether they are right. The runner's
# GPU is virtual, so its times mean nothing. The job has not run yet.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install, and make sure that the backend is Metal
        id: install
        run: |
          make .venv/with-test
          .venv/bin/python -c "import mlx_ops; assert mlx_ops.backend() == 'metal'"
      - name: Self-check
        run: .venv/bin/python -m mlx_ops
      # The runner has 7 GB for the CPU and the GPU together, so the tests run one at a time.
      - name: Suite
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: .venv/bin/python -m pytest --backends gpu
