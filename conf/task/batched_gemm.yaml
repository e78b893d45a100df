name: batched_gemm
