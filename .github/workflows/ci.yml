name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  emulator:
    name: Lint and test on the emulator (torch ${{ matrix.torch }})
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.14", torch: "2.11" }
          - { python: "3.15", torch: "2.16" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo "torch==${{ matrix.torch }}.*" > "$RUNNER_TEMP/constraints.txt"
      - run: bash .ci/run
        env:
          PIP_CONSTRAINT: ${{ runner.temp }}/constraints.txt
