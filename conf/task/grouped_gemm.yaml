name: grouped_gemm
