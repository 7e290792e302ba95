"""Helpers for the tests of the harness."""
