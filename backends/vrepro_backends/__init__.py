"""Code that runs inside the vLLM under test. Never imports the harness."""
