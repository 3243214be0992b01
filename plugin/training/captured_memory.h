#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace shardwright::replays {

/// A CUDA graph holds the addresses of the parameters that it uses, and a new plan moves those.
class CapturedMemory {
 public:
  void beginCapture();
  /// Takes the parameters of all parallelized models, and follows those that the capture has used.
  void endCapture(const std::vector<at::Tensor>& parameters);
  void requireUnmoved() const;

 private:
  struct Place {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  };

  std::optional<at::CallbackHandle> observer_;
  std::vector<Place> places_;
};

}  // namespace shardwright::replays
