// Collectives that run while the caller goes on.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <vector>

namespace shardwright {

class InFlight {
 public:
  /// Calls of Group inside `launch` return at once. Their results must not be read before wait(), and their
  /// tensors must be on the mesh's device.
  void start(c10::function_ref<void()> launch);
  void wait();

  /// For Group: whether a start() is running on this thread, and handing it a collective's wait.
  static bool isLaunching();
  static void adopt(std::function<void()> wait);

 private:
  std::vector<std::function<void()>> waits_;
};

}  // namespace shardwright
