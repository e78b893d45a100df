// A kernel for each limit, with one planted fault. in_cuda.py builds and calls them.
#include <cuda_fp16.h>

template <bool kMax> __device__ float over_block(float value) {
  __shared__ float parts[32];
  for (int step = 16; step; step /= 2) {
    float other = __shfl_xor_sync(~0u, value, step);
    value = kMax ? fmaxf(value, other) : value + other;
  }
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  value = parts[0];
  for (int warp = 1; warp < blockDim.x / 32; warp++)
    value = kMax ? fmaxf(value, parts[warp]) : value + parts[warp];
  return value;
}

__global__ void scale(const float4* x, float4* y, int size) {
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < size; at += gridDim.x * blockDim.x) {
    float4 v = x[at];
    y[at] = {2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w};
  }
}

// Its 128 values cannot stay in the 64 registers that the bounds leave it.
__global__ void __launch_bounds__(256, 4) whole_row(const float* x, float* y) {
  int first = blockIdx.x * 32768 + threadIdx.x;
  float row[128], top = -INFINITY, sum = 0;
#pragma unroll
  for (int i = 0; i < 128; i++) top = fmaxf(top, row[i] = x[first + 256 * i]);
  top = over_block<true>(top);
#pragma unroll
  for (int i = 0; i < 128; i++) sum += row[i] = __expf(row[i] - top);
  sum = 1 / over_block<false>(sum);
#pragma unroll
  for (int i = 0; i < 128; i++) y[first + 256 * i] = row[i] * sum;
}

__global__ void scattered(const float* x, float* y, int size) {
  int col = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
  y[col * size + row] = x[row * size + col];
}

__global__ void three_passes(const float* x, float* y, int cols) {
  x += blockIdx.x * cols, y += blockIdx.x * cols;
  float top = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) top = fmaxf(top, x[i]);
  top = over_block<true>(top);
  for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += __expf(x[i] - top);
  sum = 1 / over_block<false>(sum);
  for (int i = threadIdx.x; i < cols; i += blockDim.x) y[i] = __expf(x[i] - top) * sum;
}

__global__ void unpadded_tile(const float* x, float* y, int size) {
  __shared__ float tile[32][32];
  int down = blockIdx.y * 32, across = blockIdx.x * 32;
  for (int i = 0; i < 32; i += 8)
    tile[threadIdx.y + i][threadIdx.x] = x[(down + threadIdx.y + i) * size + across + threadIdx.x];
  __syncthreads();
  for (int i = 0; i < 32; i += 8)
    y[(across + threadIdx.y + i) * size + down + threadIdx.x] = tile[threadIdx.x][threadIdx.y + i];
}

__global__ void tiled_gemm(const half* a, const half* b, half* c, int size) {
  __shared__ float left[32][32], right[32][32];
  int row = blockIdx.y * 32 + threadIdx.y, col = blockIdx.x * 32 + threadIdx.x;
  float total = 0;
  for (int start = 0; start < size; start += 32) {
    left[threadIdx.y][threadIdx.x] = a[row * size + start + threadIdx.x];
    right[threadIdx.y][threadIdx.x] = b[(start + threadIdx.y) * size + col];
    __syncthreads();
    for (int i = 0; i < 32; i++) total += left[threadIdx.y][i] * right[i][threadIdx.x];
    __syncthreads();
  }
  c[row * size + col] = total;
}

__global__ void powers(const float* x, float* y) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  float value = x[at], total = 0;
#pragma unroll
  for (int power = 1; power <= 32; power++) total += __powf(value, power) * (1.f / power);
  y[at] = total;
}

#define LAUNCHER(name, T) \
  extern "C" void name(const T* x, const T* other, T* y, int rows, int cols, cudaStream_t stream)

LAUNCHER(small_grid, float4) { scale<<<32, 1024, 0, stream>>>(x, y, rows * cols / 4); }
LAUNCHER(spills, float) { whole_row<<<rows, 256, 0, stream>>>(x, y); }
LAUNCHER(uncoalesced, float) { scattered<<<dim3(cols / 256, rows), 256, 0, stream>>>(x, y, rows); }
LAUNCHER(rereads, float) { three_passes<<<rows, 1024, 0, stream>>>(x, y, cols); }
LAUNCHER(bank_conflicts, float) {
  unpadded_tile<<<dim3(cols / 32, rows / 32), dim3(32, 8), 0, stream>>>(x, y, rows);
}
LAUNCHER(low_occupancy, float4) {
  cudaFuncSetAttribute(scale, cudaFuncAttributeMaxDynamicSharedMemorySize, 96 * 1024);
  scale<<<8192, 64, 96 * 1024, stream>>>(x, y, rows * cols / 4);
}
LAUNCHER(no_tensor_cores, half) {
  tiled_gemm<<<dim3(cols / 32, rows / 32), dim3(32, 32), 0, stream>>>(x, other, y, rows);
}
LAUNCHER(special_functions, float) { powers<<<rows * cols / 256, 256, 0, stream>>>(x, y); }
