"""The sequence operations behind oxjax's layers. This package knows nothing of models or training.

Each operation is a folder: `reference.py` is the specification, `chunked.py` the matmul form in plain JAX,
`mosaic*.py` the Pallas kernels, and `__init__.py` the one function that callers use.
"""
