#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

/// A tensor with a geometry but no data, for rules and view operators to look at. Its storage claims `bytes`.
inline at::Tensor ghostOf(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset,
                          at::ScalarType dtype, size_t bytes = size_t{1} << 60,
                          at::DeviceType device = at::kCPU) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device));
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      std::move(storage),
      c10::DispatchKeySet(device == at::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::Meta),
      c10::scalarTypeToTypeMeta(dtype));
  impl->set_sizes_and_strides(sizes, strides, offset);
  return at::Tensor(std::move(impl));
}

/// A tensor on the meta device, made without a call of the dispatcher.
inline at::Tensor withoutData(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return ghostOf(sizes, strides, 0, dtype, size_t{1} << 60, at::kMeta);
}

}  // namespace shardwright
