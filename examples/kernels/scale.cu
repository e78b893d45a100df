// Twice each value of a float vector.
//
//   harness task=expr task.expr=2*x 'task.inputs={x:[100000000]}' task.dtype=fp32 \
//       candidate.path=examples/kernels/scale.cu

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

__global__ void twice(const float* x, float* out, int64_t n) {
  const int64_t at = 4 * (blockIdx.x * static_cast<int64_t>(blockDim.x) + threadIdx.x);
  if (at + 4 <= n) {
    const float4 v = *reinterpret_cast<const float4*>(x + at);
    *reinterpret_cast<float4*>(out + at) = {2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w};
  } else {
    for (int64_t i = at; i < n; ++i) out[i] = 2 * x[i];
  }
}

at::Tensor run(const at::Tensor& x) {
  at::Tensor out = at::empty_like(x);
  const int64_t n = x.numel();
  twice<<<(n + 1023) / 1024, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), n);
  return out;
}
