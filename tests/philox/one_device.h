// PyTorch's CUDA launches, played on the CPU thread by thread. It goes from threads to elements, where the
// product goes from elements to threads, and takes its words from PyTorch's own Philox.
#pragma once

#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/empty_strided.h>

#include "ops/random/philox.h"

namespace shardwright::philox {

/// The state of a CUDA generator.
struct CountingGenerator final : c10::GeneratorImpl {
  uint64_t key, offset;

  CountingGenerator(uint64_t seed, uint64_t start)
      : GeneratorImpl(at::kCPU, c10::DispatchKeySet(c10::DispatchKey::CPU)), key(seed), offset(start) {}
  void set_current_seed(uint64_t seed) override { key = seed; }
  void set_offset(uint64_t to) override { offset = to; }
  uint64_t get_offset() const override { return offset; }
  uint64_t current_seed() const override { return key; }
  uint64_t seed() override { return key; }
  void set_state(const c10::TensorImpl&) override { TORCH_CHECK(false, "not simulated"); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { TORCH_CHECK(false, "not simulated"); }
  GeneratorImpl* clone_impl() const override { return new CountingGenerator(key, offset); }
};

struct OneDevice {
  int64_t processors = 1, blocksEach = 1;
  /// Ways in which another release of PyTorch might differ.
  enum class Quirk : uint8_t { None, LaterRounds, LastLane, Offset, IndexOrder, Scale } quirk = Quirk::None;

  /// The whole results. `input` is dropout's.
  Pieces draw(const Request& r, const at::Tensor& input) const {
    const at::ScalarType dtype = r.options.dtype().toScalarType();
    if (dtype == at::kHalf) return launch<at::Half>(r, input);
    return dtype == at::kBFloat16 ? launch<at::BFloat16>(r, input) : launch<float>(r, input);
  }

 private:
  static std::array<float, 4> fourFrom(at::philox_engine& stream, bool normal) {
    std::array<float, 4> x{};
    for (int k = 0; k < 4; ++k) {
      const float unit = normal && k % 2 == 1 ? 2.3283064e-10F * 6.2831855F : 2.3283064e-10F;
      x[k] = std::fma(static_cast<float>(stream()), unit, unit / 2);
    }
    if (!normal) return x;
    const float r0 = std::sqrt(-2 * std::log(x[0])), r2 = std::sqrt(-2 * std::log(x[2]));
    return {r0 * std::sin(x[1]), r0 * std::cos(x[1]), r2 * std::sin(x[3]), r2 * std::cos(x[3])};
  }

  template <class T>
  T transformed(const Request& r, float x, T input, bool& kept) const {
    if (r.op == Op::Bernoulli) return x < static_cast<float>(r.first) ? 1 : 0;
    if (r.op == Op::Normal) {
      const auto deviation = static_cast<float>(quirk == Quirk::Scale ? r.second * r.second : r.second);
      return std::fma(x, deviation, static_cast<float>(r.first));
    }
    if (r.op == Op::Uniform) {
      const T from = static_cast<float>(r.first), to = static_cast<float>(r.second), range = to - from;
      const T value = std::fma(x, static_cast<float>(range), static_cast<float>(from));
      return value == to ? from : value;
    }
    const auto keep = static_cast<float>(1 - r.first);
    kept = x < keep;
    return static_cast<float>(input) * (kept ? 1.0F : 0.0F) * (1 / keep);
  }

  template <class T>
  Pieces launch(const Request& r, const at::Tensor& input) const {
    const bool drops = r.op == Op::Dropout;
    const int64_t count = c10::multiply_integers(r.sizes);
    const int64_t threads = 256 * std::min((count + 255) / 256, processors * blocksEach);
    int64_t width = drops ? 16 / sizeof(T) : 1;
    while (count % width != 0 || r.storageOffset % width != 0) width /= 2;

    // Results are written one after another, so their strides decide which element is which.
    at::Tensor values = at::empty_strided(r.sizes, r.strides, r.options);
    if ((drops && width == 1) || quirk == Quirk::IndexOrder) values = values.contiguous();
    const at::Tensor mask = at::empty_strided(r.sizes, values.strides(), at::kBool);
    drops ? values.copy_(input) : values.zero_();
    T* const data = values.data_ptr<T>();
    bool* const kept = mask.data_ptr<bool>();

    auto& state = *r.generator.get<CountingGenerator>();
    const int64_t lanes = width == 1 ? 4 : width, apart = width == 1 ? threads : 1;
    for (int64_t thread = 0; thread < threads; ++thread) {
      at::philox_engine stream(state.key, thread, state.offset / 4);
      for (int64_t base = thread * width; base < count; base += threads * lanes) {
        std::array<float, 4> four{};
        for (int64_t k = 0, at = base; k < lanes && at < count; ++k, at += apart) {
          if (k % 4 == 0) four = fourFrom(stream, r.op == Op::Normal);
          const bool strays = at >= threads * lanes &&
                              (quirk == Quirk::LaterRounds || (quirk == Quirk::LastLane && k == lanes - 1));
          data[at] = transformed<T>(r, four[(k + (strays ? 1 : 0)) % 4], data[at], kept[at]);
        }
      }
    }
    for (int64_t done = 0; done < count; done += 4 * threads) state.offset += quirk == Quirk::Offset ? 8 : 4;
    return drops ? Pieces{values, mask} : Pieces{values};
  }
};

}  // namespace shardwright::philox
