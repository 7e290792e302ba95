# For vLLM's repository, or a fork of it. It needs no GPU and no secret.
# Replace OWNER/vrepro below with the repository that holds vrepro. GitHub gives no variable or secret to a
# pull request from a fork, so the name must stand in this file.
name: vrepro gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          repository: OWNER/vrepro
      # HEAD is the pull request merged into its base, and the tags give a commit its version.
      - uses: actions/checkout@v4
        with:
          path: under-test
          fetch-depth: 0
      # The index of executed lines. With it, a later push of this pull request needs fewer runs.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/vrepro/lines
          key: vrepro-lines-${{ github.run_id }}
          restore-keys: vrepro-lines-
      - run: make install
      # The table goes to the run's summary, and the annotations to the pull request's diff.
      - run: .venv/bin/vrepro gate under-test --against HEAD^1 --max-time 45m --junit gate.xml >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: vrepro-gate
          path: |
            gate.xml
            results/report
