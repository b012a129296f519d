"""Trained models as folders: writing them, and loading them or a run."""
