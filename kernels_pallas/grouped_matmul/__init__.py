"""A matrix product in which each run of rows has a matrix of its own: the core of dropless MoE."""

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import Implementation, operation, select


@operation
def grouped_matmul(
    x: Float[Array, "M I"],
    w: Float[Array, "E O I"],
    sizes: Int[Array, " E"],
    *,
    implementation: Implementation = "chunked",
) -> Float[Array, "M O"]:
    """The first `sizes[0]` rows meet `w[0]`, the next `sizes[1]` meet `w[1]`, and so on. Rows left over give zeros."""
    return select("grouped_matmul", implementation)(x, w, sizes)
