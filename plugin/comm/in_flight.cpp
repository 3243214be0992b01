#include "plugin/comm/in_flight.h"

#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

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

bool InFlight::adopts(const c10::intrusive_ptr<c10d::Work>& work) {
  if (launching != nullptr) launching->waits_.emplace_back([work] { work->wait(); });
  return launching != nullptr;
}

}  // namespace shardwright
