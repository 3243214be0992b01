#include "plugin/comm/in_flight.h"

namespace shardwright {

Deferral::Steps*& Deferral::open() {
  thread_local Steps* steps = nullptr;
  return steps;
}

}  // namespace shardwright
