#include <mma.h>

using namespace nvcuda::wmma;

__global__ void prepare(half* q) { q[threadIdx.x] = half(); }

__global__ void multiply(const half* q, const half* k, float* out) {
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> product;
  load_matrix_sync(left, q, 16);
  load_matrix_sync(right, k, 16);
  fill_fragment(product, 0.0f);
  mma_sync(product, left, right, product);
  store_matrix_sync(out, product, 16, mem_row_major);
}

extern "C" void launch_prepare(half* q) { prepare<<<1, 32>>>(q); }

extern "C" void launch_multiply(half* q, half* k, float* out) { multiply<<<1, 32>>>(q, k, out); }
