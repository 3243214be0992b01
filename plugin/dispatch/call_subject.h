// What a call of the program's tells the checks that keep ranks together.
#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

/// For a tensor that each rank has cut from a plain one of its own.
void noteUncomparedReplicas(const Tensor& sharded);
/// Call before a sharded tensor is made whole for the program. If it comes from no model, the ranks compare
/// the replicated tensors that have entered it.
void compareBeforeReading(const Tensor& tensor);

/// Names the call's collectives and results for lockstep.h, and notes its writes to parameters. Where a plain
/// tensor meets a model's outside the model's call, it has the ranks compare that. Calls within it do
/// nothing.
class CallSubject {
 public:
  explicit CallSubject(const Invocation& invocation);

  /// Whether the call goes on with a model's tensors outside the model, where nothing was compared before.
  bool followsModel() const { return followsModel_; }

 private:
  std::optional<Subject> subject_;
  bool followsModel_ = false;
};

}  // namespace shardwright
