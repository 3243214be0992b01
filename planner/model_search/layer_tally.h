// Adds up the operators of a layer, in the terms of the model profile.
#pragma once

#include <map>
#include <span>

#include "planner/layer_search/model/model.h"
#include "planner/model_search/trace.h"
#include "plugin/rules/rule.h"

namespace shardwright::model_search {

/// Tensor parallelism is Megatron's: a product with a weight splits its result's features. The factors of the
/// operators' rules then say where that split goes, and which product sums over it.
///
/// The trace shows what autograd saves by a call of shardwright::note_saved on each such tensor.
class LayerTally {
 public:
  LayerTally(const Trace& step, double batch);

  /// Call it on each part of the forward pass, in order. The head's last product stays split, as logits do.
  planner::LayerType addUp(std::span<const Event* const> events, bool isHead);
  /// Masks and position tables serve all layers, and would set apart the first one to save them.
  double savedForAll() const { return savedForAll_; }

 private:
  /// What is known of a tensor's memory, and so of all its views.
  struct Memory {
    /// A parameter, or computed from parameters alone.
    bool isWeight = false;
    bool dependsOnWeights = false;
    bool isSaved = false;
    /// The last part that made it or took it as its input.
    int part = -1;
  };
  /// A product of two activations. It is attention if a softmax and a second product follow.
  struct Scores {
    planner::Matmul product;
    bool normalized = false;
    double traffic = 0, saved = 0;
  };

  const TensorFacts& facts(int tensor) const { return step_.tensors[tensor]; }
  Memory& memory(int tensor) { return memories_[facts(tensor).root]; }
  double bytesHeld(int tensor) const;
  bool isSplit(int tensor) const { return splitStrides_.contains(facts(tensor).root); }
  bool isSplit(int tensor, size_t dim) const;
  void splitAlong(int tensor, size_t dim);
  bool areScores(int tensor) const;

  void followWeights(std::span<const Event* const> events);
  bool passSplits(const Event& event, const Rule& rule);
  void save(int tensor);
  void addAttention(const Event& event);
  void addProduct(const Event& event, const Rule& rule, double flops, bool staysSplit);
  void addOther(const Event& event);
  void addMatmul(planner::Matmul matmul);
  void settleScores();

  const Trace& step_;
  const double batch_;
  std::vector<Memory> memories_;
  double savedForAll_ = 0;

  // Of the part that is being added up.
  int part_ = -1;
  planner::LayerType layer_;
  /// By memory: the ranges of strides that the split features take up, which no view changes.
  std::multimap<int, std::pair<int64_t, int64_t>> splitStrides_;
  std::optional<Scores> scores_;
  bool awaitsSum_ = false;
};

}  // namespace shardwright::model_search
