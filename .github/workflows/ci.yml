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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # .ci/run wants root on Debian. Its sandboxes and clusters make namespaces, and its tests need orphans reaped.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Let root read the runner's checkout
        run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # pip's torch would bring 3 GB of CUDA. `make install` keeps this .venv, and the torch that it can see.
      - name: Install a CPU build of torch
        run: |
          micromamba create --yes --quiet --prefix /opt/torch --channel conda-forge \
            python=3.11 "pytorch-cpu=$(sed -n 's/^torch==//p' constraints.txt)"
          /opt/torch/bin/python -m venv --system-site-packages .venv
      - run: .ci/run
