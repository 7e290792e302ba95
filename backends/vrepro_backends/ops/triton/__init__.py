"""Triton twins of the torch ops, under the same names and signatures.

They are safe under graph capture: none reads a tensor on the host, and one call compiles all that any later
call on the same model needs, since sizes that vary between calls are never specialised on.
"""
