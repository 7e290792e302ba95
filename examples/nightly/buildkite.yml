# Add a schedule to the pipeline. The agent needs RAY_ADDRESS and RAY_AUTH_TOKEN, and keeps the store.
steps:
  - label: vrepro nightly
    agents: {queue: vrepro}
    timeout_in_minutes: 420
    env: {VREPRO_RESULTS: /var/lib/vrepro/results}
    artifact_paths: [junit.xml]
    command: |
      make install
      status=0
      .venv/bin/vrepro sweep --tag headline --tag probe --build latest --max-time 6h --bisect || status=$$?
      .venv/bin/vrepro report --format markdown | buildkite-agent annotate --context vrepro
      .venv/bin/vrepro report --format junit >junit.xml
      .venv/bin/vrepro prune --days 90
      exit $$status
