"""The operations at the presets' shapes, in micro-batches of 32 rows of 1,024 tokens, and at the largest head sizes."""

from kernels_pallas.cases import Case


def _case(operation: str, options: dict | None = None, documents: int = 1, **sizes: int) -> Case:
    batch = {} if operation == "grouped_matmul" else {"B": 32, "T": 1024}
    return Case(operation, "bfloat16", batch | sizes, options or {}, documents)


CASES = {
    "attention, llama_124m": _case("attention", H=12, G=12, K=64, V=64),
    "attention, oleander_150m, 4 documents a row": _case("attention", documents=4, H=9, G=3, K=64, V=64),
    "attention, nano": _case("attention", H=6, G=6, K=80, V=64),
    "attention, heads of 128, window of 256": _case("attention", {"window": 256}, H=6, G=2, K=128, V=128),
    "delta_rule, oleander_150m": _case("delta_rule", H=9, K=64, V=64),
    "delta_rule, gate in kernel, 4 documents a row": _case("delta_rule", {"gate": True}, 4, H=9, K=64, V=64),
    "delta_rule, heads of 128": _case("delta_rule", H=4, K=128, V=128),
    "ssd, nano": _case("ssd", H=12, G=1, P=64, N=64),
    "ssd, heads of 128, 4 documents a row": _case("ssd", documents=4, H=6, G=2, P=128, N=128),
    "mamba3, SISO, 4 documents a row": _case("mamba3", documents=4, H=12, R=1, P=64, N=64),
    "mamba3, MIMO of rank 4, 8 rows": _case("mamba3", documents=4, B=8, H=12, R=4, P=64, N=64),
    "selective_scan, 4 documents a row": _case("selective_scan", documents=4, E=768, N=16),
    "grouped_matmul, nano": _case("grouped_matmul", M=65536, E=4, I=384, O=384),
    "grouped_matmul, 32 experts": _case("grouped_matmul", M=65536, E=32, I=384, O=384),
    "short_conv, oleander_150m, 4 documents a row": _case("short_conv", {"length": 1.0}, 4, H=9, K=64, W=4),
    "residual_norm, llama_124m": _case("residual_norm", {"eps": 1e-6, "kept": "float32"}, S=1, D=768),
    "residual_norm, oleander_150m": _case("residual_norm", {"eps": 1e-6, "kept": "bfloat16"}, S=8, D=576),
}
