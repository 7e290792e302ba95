"""Runs vLLM's own Triton kernels on a CPU, many programs of a grid at a time.

Triton's interpreter runs one program after another, and computes on the raw bits of bfloat16.
This keeps its front end, and with it the language's typing rules, but gives every value a leading
axis of programs and rounds as a GPU does. Programs of a grid may run in any order, so running them
in step is a valid schedule. Where they disagree on a branch, their stores are undone and each side
runs again on its own.
"""
