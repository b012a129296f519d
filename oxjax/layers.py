"""The public API for a mixer or a feed-forward part of your own. docs/extending.md has worked examples."""

from oxjax.config.fields import Count, Natural, NonNegative, Positive, Share
from oxjax.model.cache import Context, KVCache, attend_to_cache
from oxjax.model.layers import CausalConv, Linear, RMSNorm, swiglu
from oxjax.model.params import Role, constant, normal, param, uniform
from oxjax.model.registry import FeedForward, Mixer, register
from oxjax.tools.contract import check_contract

__all__ = [
    "CausalConv",
    "Context",
    "Count",
    "FeedForward",
    "KVCache",
    "Linear",
    "Mixer",
    "Natural",
    "NonNegative",
    "Positive",
    "RMSNorm",
    "Role",
    "Share",
    "attend_to_cache",
    "check_contract",
    "constant",
    "normal",
    "param",
    "register",
    "swiglu",
    "uniform",
]
