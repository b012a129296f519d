"""The schema and its readers. Nothing here imports JAX, so a mistake is reported at once."""
