"""Generating text, from Python and behind an OpenAI-compatible server."""
