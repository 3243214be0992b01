// Draws a rank's piece of a random tensor alone, with the values that one device would have drawn.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>

#include "ops/random/philox_map.h"
#include "plugin/layout/index_set.h"

namespace shardwright::philox {

struct Request {
  Op op = Op::Uniform;
  /// The operator's own numbers: from and to, mean and std, or p.
  double first = 0, second = 0;
  at::TensorOptions options;
  at::Generator generator;
  /// Of the whole tensor, which must be dense.
  at::IntArrayRef sizes, strides;
  int64_t storageOffset = 0;
  Box box;
  /// Dropout's piece of its input.
  at::Tensor input;
};

/// The piece of each of the operator's results.
using Pieces = std::vector<at::Tensor>;

/// Gives what `fromWhole` would, and leaves the generator as it would. That is called until the engine has
/// been seen to agree with it. Ranks decide apart, so it must not communicate.
Pieces draw(const Request& request, const std::function<Pieces()>& fromWhole);

/// A vendor's runtime.
class Engine {
 public:
  virtual ~Engine() = default;
  /// How many threads PyTorch's largest launch has, or 0 if the engine cannot draw there just now.
  virtual uint32_t threads(at::Device device) = 0;
  /// Runs drawItem on every item of the launch's block.
  virtual void run(const Launch& launch, at::ScalarType dtype, at::Device device) = 0;
};

/// The engine must outlive its use; null removes it. Either way, earlier checks are forgotten.
void setEngine(c10::DeviceType device, Engine* engine);
Engine* engineFor(c10::DeviceType device);

}  // namespace shardwright::philox
