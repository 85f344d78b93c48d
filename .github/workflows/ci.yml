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
  test:
    # Not in a container: the tests start containerd and a kubelet.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/release runs the released commit
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Remove the runner's Docker, which conflicts with the containerd package
        run: sudo apt-get remove -y containerd.io
      - name: Lint and test
        run: sudo env "PATH=$PATH" .ci/run
