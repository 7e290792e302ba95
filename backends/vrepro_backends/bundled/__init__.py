"""The bundled backend: a vLLM plugin with its own attention, indexer and MoE routing. See `plugin`."""
