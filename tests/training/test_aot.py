import json

import pytest

from kernels_pallas import aot
from tests.kernels.mosaic_helpers import needs_mosaic, run_module
from tests.kernels.test_mosaic_aot import KERNELS


@pytest.mark.aot
@needs_mosaic
@pytest.mark.skipif(not aot.available(), reason="JAX's CUDA plugin is absent: install the extra `aot`")
def test_nano_compiles_for_one_and_eight_h100s_with_the_kernels_inside():
    one, eight = json.loads(run_module("tests.training.compile_nano", timeout=900))
    assert one == eight == {"dtype": "bfloat16", "kernels": KERNELS, "gathered": []}
