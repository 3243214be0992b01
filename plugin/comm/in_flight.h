// Collectives that run while the caller goes on.
#pragma once

#include <functional>
#include <utility>
#include <vector>

namespace shardwright {

/// Within one, collectives return once they have started. Their results are filled when the steps have run.
class Deferral {
 public:
  using Steps = std::vector<std::function<void()>>;

  explicit Deferral(Steps& steps) : outer_(std::exchange(open, &steps)) {}
  ~Deferral() { open = outer_; }
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;

  /// Runs `step` now, or inside a Deferral after the steps before it.
  template <class Step>
  static void then(Step step) {
    open == nullptr ? step() : open->push_back(std::move(step));
  }
  static bool isOpen() { return open != nullptr; }
  /// Runs the steps that have been put off so far.
  static void catchUp() {
    if (isOpen()) run(*open);
  }
  static void run(Steps& steps) {
    for (const auto& step : std::exchange(steps, {})) step();
  }

 private:
  static inline thread_local Steps* open = nullptr;
  Steps* outer_;
};

class InFlight {
 public:
  /// Collectives inside `launch` return at once. Their results must not be read before wait().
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
