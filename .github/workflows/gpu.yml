name: GPU

# Only someone with write access can start this, so no pull request from a fork ever reaches a
# self-hosted runner. Do not add a pull_request or pull_request_target trigger.
on:
  workflow_dispatch:
    inputs:
      runners:
        description: Labels of self-hosted GPU runners, as a JSON list
        default: '["h100", "h200"]'
        required: true
      full:
        description: Run the full benchmark
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  measure:
    name: Test and benchmark on ${{ matrix.gpu }}
    strategy:
      fail-fast: false
      matrix:
        gpu: ${{ fromJSON(inputs.runners) }}
    runs-on: [self-hosted, linux, "${{ matrix.gpu }}"]
    # Two runs on one machine would spoil each other's times.
    concurrency: gpu-${{ matrix.gpu }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet --editable '.[test]' nox
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Require a GPU, since the emulator would pass without one
        run: |
          sepconv info
          python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
      - run: nox --no-venv -s tests
      - name: Benchmark on every GPU of the runner
        env:
          FULL: ${{ inputs.full && '--full' || '' }}
        run: >
          torchrun --standalone --nproc-per-node=gpu
          -m sepconv bench --reports build/results ${FULL:+"$FULL"}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.gpu }}
          path: build/results/*.json

  report:
    name: Merge the results into the report
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: build/results
      - run: pip install --quiet '.[bench]'
      - run: find build/results -name '*.json' -exec sepconv report --merge {} +
      - uses: actions/upload-artifact@v4
        with:
          name: reports
          path: reports
