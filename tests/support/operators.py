from common.engine.backends.reference.gemm import Matrix


def matrix_of(ops, weight):
    """A matrix or a stack of them, as these operators store it."""
    matrix = Matrix(ops.gemm.allocate(weight.shape, weight.dtype, wide=False), *weight.shape[-2:])
    for own, values in (
        [(matrix, weight)] if weight.ndim == 2 else zip(map(matrix.of, range(len(weight))), weight, strict=True)
    ):
        ops.gemm.write(own, 0, values)
    return matrix
