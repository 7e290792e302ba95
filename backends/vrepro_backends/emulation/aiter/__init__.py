"""AMD's AITER: a `table` of rows, laid out as a `package` with the `names` that the build imports.

With `--aiter`, a dry run takes AITER's own Python instead, above a native layer that is skipped (`real`).
"""
