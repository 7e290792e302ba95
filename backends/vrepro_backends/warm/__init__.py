"""Warm starts: a `parent` imports vLLM's large dependencies once, and forks each `program` from there.

The parent never imports vLLM and never runs a program, so nothing passes from one run to the next.
`preloaded` makes the modules look unimported to a program until it asks for them.
"""
