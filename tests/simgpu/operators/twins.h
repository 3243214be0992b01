// CPU tensors over the memory of CUDA tensors, for the CPU's kernels to work on.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/native/cuda/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>
#include <map>

#include "tests/simgpu/device/api.h"

namespace simgpu {

using at::Tensor;
using c10::DispatchKey;

inline size_t spanOf(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

inline Access accessTo(const Tensor& tensor, bool writes) {
  return {writes ? tensor.mutable_data_ptr() : tensor.const_data_ptr(), spanOf(tensor), writes};
}

inline void copyFlags(const Tensor& to, const Tensor& from) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

inline void copyGeometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline Tensor viewOn(c10::Storage storage, DispatchKey key, const Tensor& like) {
  Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copyGeometry(view, like);
  copyFlags(view, like);
  return view;
}

/// CPU twins of one call's CUDA tensors, which share storages and identities as those do.
class Twins {
 public:
  Twins(c10::Device device, std::string name) : device_(device), name_(std::move(name)) {}

  Tensor onHost(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    Tensor& twin = twins_[tensor.unsafeGetTensorImpl()];
    if (twin.defined()) return twin;
    const c10::Storage& real = tensor.storage();
    c10::Storage& storage = storages_[real.unsafeGetStorageImpl()];
    if (!storage) {
      storage = c10::Storage(c10::Storage::use_byte_size_t(), real.nbytes(),
                             {hostAddress(real.data()), at::kCPU}, c10::GetCPUAllocator(), real.resizable());
      realStorages_[storage.unsafeGetStorageImpl()] = real;
    }
    twin = viewOn(storage, DispatchKey::CPU, tensor);
    reals_[twin.unsafeGetTensorImpl()] = tensor;
    return twin;
  }

  /// Follows the kernel if it has resized an `out` argument.
  void followResize(const Tensor& tensor) {
    const Tensor twin = onHost(tensor);
    const c10::Storage &real = tensor.storage(), &storage = twin.storage();
    const bool moved = storage.data() != hostAddress(real.data()) && storage.nbytes() > 0;
    if (!moved && twin.sizes() == tensor.sizes() && twin.strides() == tensor.strides()) return;
    if (storage.nbytes() > real.nbytes())
      at::native::resize_bytes_cuda(real.unsafeGetStorageImpl(), storage.nbytes());
    copyGeometry(tensor, twin);
    noteWrite(tensor);
    if (moved) std::memcpy(hostAddress(real.data()), storage.data(), storage.nbytes());
  }

  Tensor onDevice(const Tensor& result) {
    TORCH_CHECK(result.layout() == at::kStrided && !result.is_quantized(), "[simgpu] the results of ", name_,
                " are not simulated");
    Tensor& real = reals_[result.unsafeGetTensorImpl()];
    if (real.defined()) return real;
    if (const auto base = realStorages_.find(result.storage().unsafeGetStorageImpl());
        base != realStorages_.end())
      return real = viewOn(base->second, DispatchKey::CUDA, result);
    real = at::detail::empty_strided_cuda(result.sizes(), result.strides(), result.scalar_type(), device_);
    copyFlags(real, result);
    noteWrite(real);
    if (real.numel() > 0) std::memcpy(hostAddress(real.data_ptr()), result.const_data_ptr(), spanOf(real));
    return real;
  }

 private:
  void noteWrite(const Tensor& tensor) const {
    touch(c10::cuda::getCurrentCUDAStream(), name_, {{accessTo(tensor, true)}});
  }

  c10::Device device_;
  std::string name_;
  std::map<const c10::TensorImpl*, Tensor> twins_, reals_;
  std::map<const c10::StorageImpl*, c10::Storage> storages_, realStorages_;
};

}  // namespace simgpu
