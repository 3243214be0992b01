#pragma once

#include <map>

#include "planner/model_search/trace.h"

namespace shardwright::model_search {

/// Builds a Step from the calls that a dispatch mode reports. It holds no tensor alive, and so sees when the
/// model lets go of each.
class Capture : public torch::CustomClassHolder {
 public:
  static constexpr size_t kMostEvents = 2'000'000;

  void addParameter(const std::string& name, const Tensor& tensor);
  void addInput(const std::string& name, const Tensor& tensor);
  void enterBlock(const std::string& name);
  void leaveBlock(const std::vector<Tensor>& outputs);
  /// `arguments` is a tuple with one entry per argument of the schema, and tuples for its lists.
  void record(const std::string& name, const std::string& overload, const IValue& arguments,
              const std::vector<std::optional<Tensor>>& results);
  void recordGradient(int of, const Tensor& gradient);

  const Trace& step() const { return trace_; }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::vector<int> tensors;
  };

  int find(const Tensor& tensor);
  int add(const Tensor& tensor, const Event* maker);
  void watch(const Tensor& tensor, int number);
  Event begin(Event::Kind kind);
  void noteReleases();
  IValue withoutData(const IValue& value, const c10::TypePtr& type, Event& event, std::string& key);

  Trace trace_;
  // A weak reference keeps an address from being used again.
  std::unordered_map<const void*, std::pair<WeakTensor, int>> tensors_;
  std::unordered_map<const void*, Memory> memories_;
  std::vector<const Memory*> live_;
  std::unordered_map<std::string, int> signatures_;
  /// By an autograd node's sequence number: the segment from there on, and the tensors that it produced.
  std::map<uint64_t, int> segmentFrom_{{0, 0}};
  std::map<std::pair<uint64_t, uint32_t>, int> edges_;
  bool segmentIsEmpty_ = false;
};

}  // namespace shardwright::model_search
