# For a runner of your own that can reach the cluster. The store lies outside the workspace, since each night
# is held against the nights before.
name: vrepro nightly
on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  sweep:
    runs-on: self-hosted
    timeout-minutes: 420
    env:
      RAY_ADDRESS: ${{ vars.RAY_ADDRESS }}
      RAY_AUTH_TOKEN: ${{ secrets.RAY_AUTH_TOKEN }}
      VREPRO_WEBHOOK: ${{ secrets.VREPRO_WEBHOOK }}
      VREPRO_RESULTS: /var/lib/vrepro/results
    steps:
      - uses: actions/checkout@v4
      - run: make install
      - run: .venv/bin/vrepro sweep --tag headline --tag probe --build latest --max-time 6h --bisect
      - if: always()
        run: .venv/bin/vrepro report --format markdown >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        run: .venv/bin/vrepro prune --days 90
      - if: always()
        uses: actions/upload-pages-artifact@v3
        with:
          path: ${{ env.VREPRO_RESULTS }}/report
  # In the repository's settings, set the source of Pages to GitHub Actions. The site holds the runs' logs.
  publish:
    needs: sweep
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
