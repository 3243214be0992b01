#include "plugin/comm/observer.h"

namespace shardwright {
namespace {

thread_local Observer* installedObserver = nullptr;

}  // namespace

Observer* Observer::active() {
  const bool listens = installedObserver != nullptr && !c10::impl::tls_is_dispatch_key_excluded(kRecordKey);
  return listens ? installedObserver : nullptr;
}

void Observer::install(Observer* observer) {
  installedObserver = observer;
  c10::impl::tls_set_dispatch_key_included(kRecordKey, observer != nullptr);
}

Deferral::Steps*& Deferral::open() {
  thread_local Steps* steps = nullptr;
  return steps;
}

Deferral::Deferral(Steps& steps) : outer_(std::exchange(open(), &steps)) {}

Deferral::~Deferral() { open() = outer_; }

void Deferral::catchUp() {
  if (open() != nullptr) run(*open());
}

void Deferral::run(Steps& steps) {
  for (const auto& step : std::exchange(steps, {})) step();
}

}  // namespace shardwright
