name: gemm_int8
