// How kernels take their numbers from a CUDA generator, eagerly and in a graph.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>

#include <utility>

#include "tests/simgpu/device/api.h"

namespace simgpu {

/// The generator states that one kernel takes while this object lives. In a graph they point to a seed and
/// an offset on the device, which PyTorch fills before each launch.
class Draws {
 public:
  using States = std::vector<at::PhiloxCudaState>;

  /// Given states are handed out again, and no generator moves.
  explicit Draws(States given = {})
      : states_(std::move(given)), repeats_(!states_.empty()), outer_(std::exchange(current, this)) {}
  Draws(const Draws&) = delete;
  ~Draws() { current = outer_; }

  const States& states() const { return states_; }

  /// The seed and the offset of the next `words` numbers.
  static std::pair<uint64_t, uint64_t> reserve(const std::optional<at::Generator>& given, uint64_t words) {
    TORCH_INTERNAL_ASSERT(current != nullptr, "[simgpu] only a kernel can draw");
    Draws& draws = *current;
    if (!draws.repeats_) draws.states_.push_back(held ? *std::exchange(held, {}) : advance(given, words));
    const at::PhiloxCudaState state = draws.states_.at(draws.next_++);
    if (!state.captured_) return {state.seed_.val, state.offset_.val};
    if (!draws.repeats_) return {0, state.offset_intragraph_};
    const auto read = [](const int64_t* address) { return *static_cast<uint64_t*>(hostAddress(address)); };
    return {read(state.seed_.ptr), read(state.offset_.ptr) + state.offset_intragraph_};
  }

  /// Has the next draw start where the default generator is now, whatever moves it meanwhile.
  static void hold(bool holds) { held = holds ? std::optional(advance({}, 0)) : std::nullopt; }

 private:
  static at::PhiloxCudaState advance(const std::optional<at::Generator>& given, uint64_t words) {
    at::Generator generator = given.value_or(at::cuda::detail::getDefaultCUDAGenerator());
    auto* const impl = at::check_generator<at::CUDAGeneratorImpl>(generator);
    const std::lock_guard lock(generator.mutex());
    return impl->philox_cuda_state(words);
  }

  static inline thread_local Draws* current = nullptr;
  static inline thread_local std::optional<at::PhiloxCudaState> held;

  States states_;
  size_t next_ = 0;
  bool repeats_;
  Draws* outer_;
};

}  // namespace simgpu
