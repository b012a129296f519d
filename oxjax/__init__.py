"""oxjax: from raw text to a trained hybrid language model.

The names in `__all__` and the command line are the public interface. Every submodule but `layers` may change.
Those names are listed in __init__.pyi and imported at first use, so that `--help` does not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
