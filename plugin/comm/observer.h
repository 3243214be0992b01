// The two ways in which compiled graphs reach into communication: recording it, and waiting for it later.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "plugin/layout/layout.h"
#include "plugin/torch_internals.h"

namespace shardwright {

/// Keeps work that is no part of the computation, such as planning, out of a recording.
struct Unrecorded {
  c10::impl::ExcludeDispatchKeyGuard pause{kRecordKey};
};

/// Runs each collective in its caller's stead, as an operator that a graph can hold.
class Observer {
 public:
  using Sum = std::optional<at::ScalarType>;

  virtual ~Observer() = default;
  /// Null unless this thread is recording.
  static Observer* active();
  static void install(Observer* observer);

  virtual at::Tensor sum(const at::Tensor& tensor, const Axis& axis, Sum sumType) = 0;
  /// `parts` gives each index of `dim` of the larger tensor to a rank.
  virtual at::Tensor scatter(const at::Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts,
                             Sum sumType) = 0;
  virtual at::Tensor gather(const at::Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts) = 0;
  virtual at::Tensor exchange(const at::Tensor& flat, const Axis& axis, const Shape& send,
                              const Shape& receive, std::string_view kind) = 0;
  /// Reports work that a graph cannot hold. The caller goes on with it.
  virtual void cannotRecord(const std::string& what) = 0;
};

/// Within one, collectives return once they have started. Their results are filled when the steps have run.
class Deferral {
 public:
  using Steps = std::vector<std::function<void()>>;

  explicit Deferral(Steps& steps);
  ~Deferral();
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;

  /// Runs `step` now, or inside a Deferral after the steps before it.
  template <class Step>
  static void then(Step step) {
    Steps* steps = open();
    steps == nullptr ? step() : steps->push_back(std::move(step));
  }
  static bool isOpen() { return open() != nullptr; }
  /// Runs the steps that have been put off so far.
  static void catchUp();
  static void run(Steps& steps);

 private:
  static Steps*& open();
  Steps* outer_;
};

}  // namespace shardwright
