#include "plugin/comm/in_flight.h"

#include <c10/util/ScopeExit.h>

#include <utility>

namespace shardwright {
namespace {

thread_local InFlight* launching = nullptr;

}  // namespace

void InFlight::start(c10::function_ref<void()> launch) {
  launching = this;
  const auto done = c10::make_scope_exit([] { launching = nullptr; });
  launch();
}

void InFlight::wait() {
  for (const auto& finish : std::exchange(waits_, {})) finish();
}

bool InFlight::isLaunching() { return launching != nullptr; }

void InFlight::adopt(std::function<void()> wait) { launching->waits_.push_back(std::move(wait)); }

}  // namespace shardwright
