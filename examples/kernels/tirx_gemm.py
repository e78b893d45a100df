"""C = A·Bᵀ in TIRx, with tiles in shared memory and no matrix instructions.

harness task=gemm task.dtype=fp16 'task.shape={m:1024,n:1024,k:1024}' \\
    candidate.path=examples/kernels/tirx_gemm.py:gemm candidate.factory=true
"""

from tvm.script import tirx as T

TILE = 16


def gemm(M, N, K, dtype="float16"):
    """Each size must be a multiple of the tile."""

    @T.prim_func
    def main(
        A: T.Buffer((M, K), dtype),
        B: T.Buffer((N, K), dtype),
        C: T.Buffer((M, N), dtype),
    ):
        T.device_entry()
        across, down = T.cta_id([N // TILE, M // TILE])
        x, y = T.thread_id([TILE, TILE])
        a = T.alloc_shared((TILE, TILE + 1), "float32")
        b = T.alloc_shared((TILE, TILE + 1), "float32")
        total = T.alloc_local((1,), "float32")
        total[0] = T.float32(0)
        for step in range(K // TILE):
            a[y, x] = T.cast(A[down * TILE + y, step * TILE + x], "float32")
            b[y, x] = T.cast(B[across * TILE + y, step * TILE + x], "float32")
            T.cuda.cta_sync()
            for k in range(TILE):
                total[0] = total[0] + a[y, k] * b[x, k]
            T.cuda.cta_sync()
        C[down * TILE + y, across * TILE + x] = T.cast(total[0], dtype)

    return main
