#include "planner/model_search/capture.h"

#include <ATen/ScalarOps.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/ghost.h"
#include "plugin/torch_internals.h"

namespace shardwright::model_search {
namespace {

struct GradientReport final : torch::autograd::FunctionPreHook {
  GradientReport(Capture* to, int of, uint32_t at)
      : capture(c10::intrusive_ptr<Capture>::reclaim_copy(to)), tensor(of), slot(at) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    if (gradients[slot].defined()) capture->recordGradient(tensor, gradients[slot]);
    return gradients;
  }

  c10::intrusive_ptr<Capture> capture;
  int tensor;
  uint32_t slot;
};

bool hasGeometry(const Tensor& tensor, const TensorFacts& facts) {
  return tensor.sizes() == at::IntArrayRef(facts.shape) &&
         tensor.strides() == at::IntArrayRef(facts.strides) && tensor.storage_offset() == facts.offset &&
         tensor.scalar_type() == facts.dtype;
}

std::vector<bool> streamedOperands(const Call& call, const std::optional<Rule>& rule) {
  std::vector<Tensor> tensors;
  for (const IValue& value : call.args)
    forEachTensor(value, [&](const Tensor& tensor, int) { tensors.push_back(tensor); });
  const bool indexes = std::ranges::count(tensors, at::kLong, &Tensor::scalar_type) > 0;
  const auto isLookedUp = [&](Dim dim) {
    return indexes && dim.factor >= 0 && rule->allFactors()[dim.factor].kind == Factor::Kind::Masked &&
           !dim.loose;
  };
  std::vector<bool> streamed;
  for (size_t k = 0; k < tensors.size(); ++k) {
    const bool skipped = rule && (rule->operands()[k].linearity == Linearity::Unread ||
                                  std::ranges::any_of(rule->operands()[k].dims, isLookedUp));
    streamed.push_back(!skipped && std::ranges::count(tensors[k].strides(), 0) == 0);
  }
  return streamed;
}

c10::TypePtr withoutOptional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

}  // namespace

Tensor ghostOf(const TensorFacts& facts) {
  return shardwright::ghostOf(facts.shape, facts.strides, facts.offset, facts.dtype);
}

int Capture::add(const Tensor& tensor, const Event* maker) {
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    refuse("the step uses a sparse or nested tensor, which cannot be planned. Write the plan by hand.");
  const int number = static_cast<int>(trace_.tensors.size());
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const auto [entry, fresh] =
      memories_.try_emplace(storage.unsafeGetStorageImpl(), Memory{storage.getWeakStorageImpl(), {}});
  Memory& memory = entry->second;
  if (fresh && maker != nullptr) live_.push_back(&memory);
  memory.tensors.push_back(number);
  const int root = memory.tensors[0];
  trace_.tensors.push_back({tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
                            tensor.scalar_type(), root, maker != nullptr ? maker->segment : -1,
                            maker != nullptr && maker->backward,
                            fresh ? -1 : trace_.tensors[root].parameter});
  tensors_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            std::pair{WeakTensor(tensor.getIntrusivePtr()), number});
  return number;
}

int Capture::find(const Tensor& tensor) {
  if (const auto known = tensors_.find(tensor.unsafeGetTensorImpl()); known != tensors_.end())
    return known->second.second;
  // Autograd hands back what it saved as a shallow copy.
  const auto memory =
      tensor.has_storage() ? memories_.find(tensor.storage().unsafeGetStorageImpl()) : memories_.end();
  if (memory != memories_.end()) {
    for (const int number : memory->second.tensors)
      if (hasGeometry(tensor, trace_.tensors[number])) return number;
  }
  return add(tensor, nullptr);
}

void Capture::addParameter(const std::string& name, const Tensor& tensor) {
  const int number = add(tensor, nullptr);
  trace_.tensors[number].parameter = static_cast<int>(trace_.parameters.size());
  trace_.parameters.push_back({name, number});
  if (const auto edge = internals::gradientEdgeOf(tensor))
    edge->hooks->push_back(std::make_unique<GradientReport>(this, number, 0));
}

void Capture::addInput(const std::string& name, const Tensor& tensor) {
  trace_.inputs.push_back({name, add(tensor, nullptr)});
}

void Capture::enterBlock(const std::string& name) {
  noteReleases();
  if (!segmentIsEmpty_) trace_.segments.emplace_back();
  trace_.segments.back().block = name;
  segmentFrom_[at::sequence_number::peek()] = static_cast<int>(trace_.segments.size()) - 1;
  segmentIsEmpty_ = false;
}

void Capture::leaveBlock(const std::vector<Tensor>& outputs) {
  for (const Tensor& output : outputs) trace_.segments.back().outputs.push_back(find(output));
  enterBlock(trace_.segments.back().block);
  trace_.segments.back().block.clear();
  segmentIsEmpty_ = true;
}

void Capture::noteReleases() {
  std::erase_if(live_, [&](const Memory* memory) {
    if (!memory->storage.expired()) return false;
    const Event& last = trace_.events.back();
    trace_.events.push_back({Event::Kind::Free, memory->tensors[0], last.segment, last.backward});
    return true;
  });
}

Event Capture::begin(Event::Kind kind) {
  if (trace_.events.size() >= kMostEvents)
    refuse("the step has more than ", kMostEvents, " events. Plan with a shorter example input.");
  noteReleases();
  Event event{kind, 0, static_cast<int>(trace_.segments.size()) - 1};
  const auto node = torch::autograd::get_current_node();
  if (!node) {
    segmentIsEmpty_ = false;
    return event;
  }
  event.backward = true;
  const bool accumulates = node->sequence_nr() == UINT64_MAX;
  event.segment = accumulates ? trace_.events.back().segment
                              : std::prev(segmentFrom_.upper_bound(node->sequence_nr()))->second;
  for (size_t k = 0; k < event.hints.size() && k < node->num_outputs(); ++k) {
    const torch::autograd::Edge& edge = node->next_edge(k);
    if (!edge.is_valid()) continue;
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get())) {
      event.hints[k] = find(leaf->variable);
    } else if (const auto known = edges_.find({edge.function->sequence_nr(), edge.input_nr});
               known != edges_.end()) {
      event.hints[k] = known->second;
    }
  }
  return event;
}

void Capture::watch(const Tensor& tensor, int number) {
  const auto edge = internals::gradientEdgeOf(tensor);
  if (!edge || edge->maker == nullptr) return;
  if (edges_.try_emplace({edge->maker->sequence_nr(), edge->slot}, number).second)
    edge->hooks->push_back(std::make_unique<GradientReport>(this, number, edge->slot));
}

IValue Capture::withoutData(const IValue& value, const c10::TypePtr& type, Event& event, std::string& key) {
  const c10::TypePtr wanted = withoutOptional(type);
  if (value.isTensor()) {
    const int number = find(value.toTensor());
    if (!event.backward) watch(value.toTensor(), number);
    event.operands.push_back(number);
    const TensorFacts& facts = trace_.tensors[number];
    const bool tracked = value.toTensor().requires_grad();
    key += text(shapeText(facts.shape), shapeText(facts.strides), facts.dtype, tracked);
    Tensor ghost = ghostOf(facts);
    if (tracked) ghost.set_requires_grad(true);
    return ghost;
  }
  if (const auto list = wanted->cast<c10::ListType>(); list && value.isTuple()) {
    const bool sizes = list->getElementType()->kind() == c10::TypeKind::SymIntType;
    c10::impl::GenericList elements(sizes ? c10::TypePtr(c10::IntType::get()) : list->getElementType());
    for (const IValue& element : value.toTupleRef().elements())
      elements.push_back(withoutData(element, list->getElementType(), event, key));
    key += ';';
    return elements;
  }
  key += text(value, ',');
  if (wanted->kind() == c10::TypeKind::FloatType && value.isInt()) return static_cast<double>(value.toInt());
  if (wanted->kind() != c10::TypeKind::TensorType || !value.isScalar()) return value;
  event.operands.push_back(-1);
  return at::native::wrapped_scalar_tensor(value.toScalar());
}

void Capture::record(const std::string& name, const std::string& overload, const IValue& arguments,
                     const std::vector<std::optional<Tensor>>& results) {
  Event event = begin(Event::Kind::Operator);
  Signature signature{{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}},
                      name.substr(name.rfind(':') + 1),
                      event.backward};
  std::string key = text(name, '.', overload, event.backward);
  const auto& schema = signature.call.op.schema().arguments();
  for (size_t k = 0; k < schema.size(); ++k)
    signature.call.args.push_back(
        withoutData(arguments.toTupleRef().elements().at(k), schema[k].type(), event, key));

  for (const std::optional<Tensor>& result : results) {
    int number = -1;
    if (result && result->defined()) {
      const auto known = tensors_.find(result->unsafeGetTensorImpl());
      const bool handedBack =
          known != tensors_.end() && hasGeometry(*result, trace_.tensors[known->second.second]);
      number = handedBack ? known->second.second : add(*result, &event);
      if (!handedBack)
        trace_.tensors[number].plain = std::ranges::all_of(
            event.operands, [&](int operand) { return operand < 0 || trace_.tensors[operand].plain; });
      if (signature.name == "_to_copy")
        trace_.tensors[number].parameter = trace_.tensors[event.operands[0]].parameter;
      key += shapeText(trace_.tensors[number].shape);
    }
    event.results.push_back(number);
    signature.results.push_back(number < 0 ? std::nullopt : std::optional(trace_.tensors[number]));
  }
  const auto [known, fresh] = signatures_.try_emplace(std::move(key), trace_.signatures.size());
  if (fresh) {
    signature.work = workOf(signature.call);
    const Entry* entry = findEntry(signature.call.op);
    const std::optional<Rule> rule = factorsOfCall(signature.call);
    signature.takesHints = entry != nullptr && (entry->hinted || entry->kernel || (rule && rule->across));
    signature.streamed = streamedOperands(signature.call, rule);
    trace_.signatures.push_back(std::move(signature));
  }
  event.subject = known->second;
  trace_.events.push_back(std::move(event));
}

void Capture::recordGradient(int of, const Tensor& gradient) {
  Event event = begin(Event::Kind::Gradient);
  event.subject = of;
  event.operands = {find(gradient)};
  trace_.events.push_back(std::move(event));
}

}  // namespace shardwright::model_search
