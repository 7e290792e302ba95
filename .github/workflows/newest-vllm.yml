# Says, within a week of a vLLM release, what of it the emulation cannot serve.
name: newest vLLM
on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - run: make dev
      - run: .venv/bin/vrepro doctor --build latest
      - name: Pin the newest release, in this checkout only
        if: ${{ !cancelled() }}
        run: |
          newest=$(.venv/bin/python -c 'from vrepro.builds.releases import newest_release; print(newest_release())')
          sed -i "s/^PINNED_RELEASE = .*/PINNED_RELEASE = \"$newest\"/" harness/vrepro/builds/spec.py
      - if: ${{ !cancelled() }}
        run: make --keep-going test test-extended
