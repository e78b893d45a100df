name: gemm_fp8
