// A model's forward as one device would run it, for arguments of many sizes. It runs on sharded tensors under
// the eager rules. docs/internals/graphs.md describes its text.
#pragma once

#include <mutex>

#include "passes/runtime/executor.h"

namespace shardwright::passes {

class SizedGraph {
 public:
  explicit SizedGraph(std::string text);

  const std::string& text() const { return *text_; }
  /// Whether it holds for arguments of these sizes.
  bool takes(const Tensors& arguments) const;
  /// Its inputs are the arguments, and then the stored tensors.
  Tensors run(const Tensors& arguments, const Tensors& stored) const;

 private:
  std::shared_ptr<const std::string> text_;
  std::vector<std::string> conditions_;
  size_t graphBegin_ = 0;

  struct Recent {
    std::mutex mutex;
    std::deque<std::pair<std::vector<Shape>, std::shared_ptr<const Executor>>> executors;
  };
  std::shared_ptr<Recent> recent_ = std::make_shared<Recent>();
};

}  // namespace shardwright::passes
