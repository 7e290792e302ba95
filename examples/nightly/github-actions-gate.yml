# For vLLM's repository, or a fork of it. It needs no GPU, and keeps nothing between runs.
# Replace OWNER/vrepro below with the repository that holds vrepro. GitHub gives no variable or secret to a
# pull request from a fork, so the name must stand in this file.
name: vrepro gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          repository: OWNER/vrepro
      # HEAD is the pull request merged into its base, and the tags give a commit its version.
      - uses: actions/checkout@v4
        with:
          path: under-test
          fetch-depth: 0
      - run: make install
      - run: .venv/bin/vrepro sweep --tag models --profile dry --build under-test@HEAD --against under-test@HEAD^1 --max-time 100m --junit gate.xml >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: vrepro-gate
          path: |
            gate.xml
            results/report
