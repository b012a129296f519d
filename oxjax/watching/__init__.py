"""Seeing a run: its records as curves, and those as a page. No JAX, so it is quick beside a run in progress."""
