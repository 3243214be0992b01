// Collectives that run while the caller goes on.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <vector>

namespace c10d {
class Work;
}

namespace shardwright {

class InFlight {
 public:
  /// Calls of Group inside `launch` return at once. Their results must not be read before wait(), and their
  /// tensors must be on the mesh's device.
  void start(c10::function_ref<void()> launch);
  void wait();

  /// For Group: whether a start() on this thread takes over waiting for `work`.
  static bool adopts(const c10::intrusive_ptr<c10d::Work>& work);

 private:
  std::vector<std::function<void()>> waits_;
};

}  // namespace shardwright
