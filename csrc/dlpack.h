// The part of DLPack's C exchange interface, version 1, through which a framework describes a
// tensor without a copy or a Python call. The layout is that of https://dmlc.github.io/dlpack.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace roundel::dlpack {

constexpr char kCapsuleName[] = "dlpack_exchange_api";
constexpr int kMostAxes = 16, kMostWords = 4 + 2 * kMostAxes;

struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t axes;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

struct Interface {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* python_object, Tensor* out);  // Not zero if it has set a Python error.
};

// Whether it has elements, which lie in memory in the order of their indices with no gaps.
inline bool is_contiguous(const Tensor& tensor) {
  int64_t elements = 1;
  for (int axis = tensor.axes - 1; axis >= 0; elements *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != elements) return false;
  }
  return elements;
}

// Write its device, dtype and shape, and its strides if asked. Returns the number of words.
inline int spell(const Tensor& tensor, bool strides, int64_t* words) {
  int used = 0;
  for (int64_t word : {tensor.device_type, tensor.device_index, int32_t(tensor.dtype), tensor.axes}) words[used++] = word;
  for (int axis = 0; axis < tensor.axes; ++axis) {
    words[used++] = tensor.shape[axis];
    if (strides) words[used++] = tensor.strides[axis];
  }
  return used;
}

}  // namespace roundel::dlpack
