// Collectives that run while the caller goes on.
#pragma once

#include "plugin/comm/observer.h"

namespace shardwright {

class InFlight {
 public:
  /// Calls of Group inside `launch` return at once. Their results must not be read before wait().
  template <class Launch>
  void start(const Launch& launch) {
    const Deferral deferral(waits_);
    launch();
  }
  void wait() { Deferral::run(waits_); }

 private:
  Deferral::Steps waits_;
};

}  // namespace shardwright
