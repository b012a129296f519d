"""oxjax's models in PyTorch. An export carries the other files here as they are, and oxjax itself never imports them.

They depend only on torch and transformers, whose loader follows imports of the form `from .name import`.
"""
