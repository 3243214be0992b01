#include "passes/capture/recorder.h"
#include <ATen/ops/empty.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "passes/capture/invent.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::passes {
namespace {

using c10::DispatchKey;

thread_local Recorder* activeRecorder = nullptr;

Shape placeOf(const Tensor& tensor) {
  Shape place{tensor.storage_offset(), static_cast<int64_t>(tensor.scalar_type()), tensor.is_conj(),
              tensor.is_neg()};
  place.insert(place.end(), tensor.sizes().begin(), tensor.sizes().end());
  place.insert(place.end(), tensor.strides().begin(), tensor.strides().end());
  return place;
}

bool isWrappedNumber(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

bool isOrdinary(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.key_set().has(DispatchKey::Python);
}

bool leavesBlank(const Node& node) {
  const std::string& name = node.op.operator_name().name;
  return name.starts_with("aten::empty") || name.starts_with("aten::new_empty");
}

bool readsOnlyShape(const Node& node) {
  const std::string& name = node.op.operator_name().name;
  return name.starts_with("aten::new_") || (name.starts_with("aten::") && name.ends_with("_like"));
}

bool overwrites(const Node& node, size_t arg) {
  const std::string& name = node.op.operator_name().name;
  return node.writes(arg) &&
         (node.op.schema().arguments()[arg].is_out() || node.isRandom() || name == "aten::copy_" ||
          name == "aten::fill_" || name == "aten::zero_" || name == "aten::index_copy_");
}

bool picksByMask(const IValue& indices) {
  bool mask = false;
  forEachTensor(indices, [&](const Tensor& index, int) { mask |= index.itemsize() == 1; });
  return mask;
}

// Whether the numbers among the operator's results depend on its operands' shapes alone.
bool returnsFactsOfShapes(const Node& node) {
  constexpr std::array kNames{"aten::is_same_size", "aten::_has_same_storage_numel",
                              "aten::_fused_sdp_choice", "aten::_use_cudnn_ctc_loss"};
  // The fused attention kernels return the lengths of their sequences.
  return node.op.operator_name().name.find("::_scaled_dot_product_") != std::string::npos ||
         std::ranges::any_of(kNames, [&](const char* name) { return node.is(name); });
}

void recordCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRecordKey);
  TORCH_CHECK(activeRecorder != nullptr, "[shardwright] ", op.operator_name(),
              " ran on another thread while a graph was recorded. Keep the model on one thread.");
  activeRecorder->record(op, keys, *stack);
}

// In training, a batch norm's backward is passed the running statistics but does not read them. A graph that
// kept them would forbid another forward before its backward.
bool isIgnored(const c10::FunctionSchema& schema, const Stack& arguments, size_t k) {
  if (!schema.name().ends_with("batch_norm_backward") ||
      !schema.arguments()[k].name().starts_with("running_"))
    return false;
  return std::ranges::none_of(std::array{"train", "update"}, [&](const char* flag) {
    const std::optional<int> place = schema.argumentIndexWithName(flag);
    return place && !arguments[*place].toBool();
  });
}

}  // namespace

Recorder::Recorder(Level level, const Tensors& inputs) : level_(level) {
  if (c10::impl::tls_is_dispatch_key_included(kRecordKey))
    refuse("a graph is being recorded already. Compile only the outer module.");
  for (const Tensor& input : inputs) graph_.inputs.push_back(declare(input));
  activeRecorder = this;
  setRecording(&refusal_);
}

Recorder::~Recorder() {
  activeRecorder = nullptr;
  setRecording(nullptr);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  for (auto entry = undo_.rbegin(); entry != undo_.rend(); ++entry) entry->first.copy_(entry->second);
}

void Recorder::cannotRecord(const std::string& what) {
  if (refusal_.empty()) refusal_ = what;
}

Recorder::Memory* Recorder::memoryOf(const Tensor& tensor) {
  const auto found = memories_.find(tensor.storage().unsafeGetStorageImpl());
  return found == memories_.end() ? nullptr : &found->second;
}

int Recorder::define(const Tensor& tensor, bool varies) {
  const int value = graph_.add(Type::of(tensor));
  const c10::Storage& storage = tensor.storage();
  Memory& memory = memories_
                       .try_emplace(storage.unsafeGetStorageImpl(),
                                    Memory{storage.getWeakStorageImpl(), value, tensor.storage_offset()})
                       .first->second;
  // The first name stays, so that a view that is taken twice is one value.
  memory.views.try_emplace(placeOf(tensor), value);
  memory.varies |= varies;
  return value;
}

int Recorder::declare(const Tensor& tensor) {
  const int value = define(tensor, true);
  memoryOf(tensor)->outside = true;
  return value;
}

int Recorder::importConstant(const Tensor& tensor) {
  if (tensor.requires_grad() && at::GradMode::is_enabled())
    cannotRecord("it uses a tensor that needs a gradient and is neither an argument nor a parameter");
  // For a write to a plain tensor, autograd saves a copy of the old values where no recording sees it.
  if (backward_ && savedUnseen_)
    cannotRecord("backward needs the old values of a plain tensor that it changes in place");
  const int value = define(tensor, false);
  memoryOf(tensor)->outside = true;
  graph_.constants.emplace_back(value, tensor.tensor_data());
  return value;
}

int Recorder::valueFor(const Tensor& tensor) {
  Memory* memory = memoryOf(tensor);
  if (memory == nullptr) return importConstant(tensor);
  if (const auto found = memory->views.find(placeOf(tensor)); found != memory->views.end())
    return found->second;
  if (memory->outside && !memory->varies) return importConstant(tensor);
  // A view that no operator made, such as the result of t_() or set_().
  if (graph_.types[memory->root].dtype != tensor.scalar_type() || tensor.is_conj() || tensor.is_neg())
    cannotRecord("it reinterprets a tensor's memory");
  const int value = define(tensor, false);
  append(
      makeNode("shardwright::restride",
               {Argument::of(memory->root), Argument::fixed(tensor.sizes()),
                Argument::fixed(tensor.strides()), Argument::fixed(tensor.storage_offset() - memory->offset)},
               {value}));
  return value;
}

void Recorder::run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack, bool invented) {
  running_ = !invented;
  op.redispatchBoxed(keys, &stack);
  running_ = false;
}

void Recorder::append(Node node) {
  node.backward = backward_;
  graph_.nodes.push_back(std::move(node));
}

// Whether the call comes back to the recorder as other calls.
bool Recorder::unfolds(const c10::OperatorHandle& op, c10::DispatchKeySet keys) const {
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  if (level_ == Level::Rank && keys.has(kShardedKey)) return true;
  for (const DispatchKey autocast : {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA})
    if (keys.has(autocast) && has(autocast)) return true;
  const DispatchKey backend =
      keys.has_backend(c10::BackendComponent::CUDABit) ? DispatchKey::CUDA : DispatchKey::CPU;
  return has(DispatchKey::CompositeImplicitAutograd) && !has(backend) &&
         !has(DispatchKey::CompositeExplicitAutograd) &&
         !has(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

Argument Recorder::argumentFor(const IValue& value, const c10::Argument& formal) {
  const auto named = [&](const IValue& item) {
    return item.isTensor() && item.toTensor().defined() ? valueFor(item.toTensor()) : kNone;
  };
  if (value.isTensor() && value.toTensor().defined() && !isWrappedNumber(value.toTensor()))
    return Argument::of(named(value));
  if (!value.isList() || std::ranges::none_of(value.toListRef(), &IValue::isTensor))
    return Argument::fixed(value.isList() ? IValue(value.toList().copy()) : value);
  const bool optional = formal.type()->str().find("Tensor?[]") != std::string::npos;
  Argument list{optional ? Argument::Kind::OptionalList : Argument::Kind::List};
  for (const IValue& item : value.toListRef()) list.values.push_back(named(item));
  return list;
}

bool Recorder::copiesIntoBlank(const Node& node, const Stack& arguments) {
  if (!node.is("aten::copy_") || node.operand(1) == kNone) return false;
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  return memoryOf(to)->blank != kNone && memoryOf(to)->root == node.operand(0) &&
         to.device() == from.device() && to.is_non_overlapping_and_dense() &&
         Type::of(to).matches(Type::of(from)) && !from.is_conj() && !from.is_neg();
}

void Recorder::fillIfBlank(const Tensor& tensor, bool overwritten) {
  Memory& memory = *memoryOf(tensor);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  if (const int blank = std::exchange(memory.blank, kNone);
      blank != kNone && !overwritten && tensor.is_cpu()) {
    // No operator has filled it, so it was filled through its pointer, as torch.tensor does.
    const int constant = graph_.add(Type(graph_.types[memory.root]));
    const Type& type = graph_.types[constant];
    const Tensor root =
        at::empty({0}, type.dtype).set_(tensor.storage(), memory.offset, type.sizes, type.strides);
    graph_.constants.emplace_back(constant, root.clone());
    Node& node = graph_.nodes[blank];
    const bool backward = node.backward;
    node = makeNode("aten::clone", {Argument::of(constant)}, node.results);
    node.backward = backward;
  }
}

void Recorder::prepareWrite(const Tensor& tensor) {
  Memory& memory = *memoryOf(tensor);
  if (!memory.outside) return;
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  if (!memory.varies) cannotRecord("it writes to a tensor that is neither an argument nor a buffer");
  if (memory.saved) return;
  memory.saved = true;
  const Tensor data = isSharded(tensor) ? valueOf(tensor).root().piece().data : tensor;
  const Tensor bytes = at::empty({0}, data.options().dtype(at::kByte)).set_(data.storage());
  undo_.emplace_back(bytes, bytes.clone());
}

void Recorder::check(const Node& node, const Stack& arguments, const IValue* results, bool varies) {
  const auto refuseIf = [&](bool condition, const char* what) {
    if (condition) cannotRecord(text(what, " (", node.op.operator_name(), ")"));
  };
  for (size_t k = 0; k < arguments.size(); ++k) {
    refuseIf(arguments[k].isGenerator(), "it draws from a generator of its own");
    refuseIf(arguments[k].isObject() && !node.op.operator_name().name.starts_with("profiler::"),
             "it passes an object to an operator");
  }
  if (!varies) return;
  for (size_t k = 0; k < node.op.schema().returns().size(); ++k)
    refuseIf(results[k].isScalar() && !returnsFactsOfShapes(node), "it reads a tensor's value on the host");
  if (!node.op.hasTag(at::Tag::dynamic_output_shape)) return;
  const std::optional<int> told = node.op.schema().argumentIndexWithName("output_size");
  refuseIf(node.is("aten::index.Tensor") ? picksByMask(arguments[1]) : !told || arguments[*told].isNone(),
           "a shape depends on a tensor's values");
}

void Recorder::record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  if (unfolds(op, keys)) return op.redispatchBoxed(keys, &stack);
  const Unrecorded inside;
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0) cannotRecord("it runs under a dispatch mode");
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack.size() - schema.arguments().size();
  const Stack arguments(stack.begin() + static_cast<int64_t>(first), stack.end());
  const auto forEachOperand = [&](const auto& f) {
    for (size_t k = 0; k < arguments.size(); ++k)
      forEachTensor(arguments[k], [&](const Tensor& tensor, int) {
        if (!isWrappedNumber(tensor)) f(tensor, k);
      });
  };

  // Tensors that change their geometry are recognised anew at their next use.
  const bool resizes = schema.name().starts_with("aten::resize");
  bool skipped = schema.name().starts_with("profiler::") || schema.name() == "aten::set_" ||
                 schema.name() == "aten::as_strided" || (op.hasTag(at::Tag::inplace_view) && !resizes);
  if (skipped) forEachOperand([&](const Tensor& tensor, size_t) { valueFor(tensor); });
  forEachOperand([&](const Tensor& tensor, size_t) {
    if (!isOrdinary(tensor))
      cannotRecord(text("it uses a sparse tensor or a subclass (", schema.name(), ")"));
    skipped |= !isOrdinary(tensor) || tensor.is_meta();
  });
  if (skipped) return run(op, keys, stack);

  Node node{op};
  for (size_t k = 0; k < arguments.size(); ++k)
    node.args.push_back(
        argumentFor(isIgnored(schema, arguments, k) ? IValue() : arguments[k], schema.arguments()[k]));
  bool varies = node.isRandom() || node.isOpaque() || node.isCollective();
  bool invented = isCustom(node);
  const bool clones = copiesIntoBlank(node, arguments);
  std::vector<std::tuple<Tensor, Shape, int>> writes;
  forEachOperand([&](const Tensor& tensor, size_t k) {
    if (node.writes(k)) writes.emplace_back(tensor, placeOf(tensor), valueFor(tensor));
    if (readsOnlyShape(node)) return;
    varies |= memoryOf(tensor)->varies;
    invented |= memoryOf(tensor)->invented;
    if (!node.isView()) fillIfBlank(tensor, overwrites(node, k));
    if (node.writes(k)) prepareWrite(tensor);
  });

  isCustom(node) ? inventResults(op, stack) : run(op, keys, stack, invented);
  for (const auto& [tensor, place, value] : writes)
    savedUnseen_ |= !backward_ && at::GradMode::is_enabled() && tensor.requires_grad();

  if (clones) {
    // Passes can see through a clone, but not through a write.
    const Tensor& copy = arguments[0].toTensor();
    memories_.erase(copy.storage().unsafeGetStorageImpl());
    append(makeNode("aten::clone", {node.args[1]}, {define(copy, varies)}));
    memoryOf(copy)->invented = invented;
    return;
  }
  check(node, arguments, stack.data() + first, varies);
  for (const auto& [tensor, place, value] : writes) {
    Memory* memory = memoryOf(tensor);
    if (memory == nullptr) continue;
    memory->varies |= varies;
    memory->invented |= invented;
    if (placeOf(tensor) == place) continue;
    if (memory->outside) cannotRecord("it resizes an argument or a buffer");
    memory->views.erase(place);
    memory->views[placeOf(tensor)] = value;
    graph_.types[value] = Type::of(tensor);
  }
  for (size_t k = 0; k < schema.returns().size(); ++k) {
    const c10::AliasInfo* alias = schema.returns()[k].alias_info();
    forEachResult(stack[first + k], [&](const Tensor& result) {
      bool fresh = result.defined() && (alias == nullptr || !alias->isWrite());
      if (fresh &&
          (!isOrdinary(result) || (level_ == Level::Rank && !node.isView() && memoryOf(result) != nullptr))) {
        cannotRecord(text(schema.name(), " returns a sparse tensor, a subclass or an undeclared alias"));
        fresh = false;
      }
      node.results.push_back(fresh ? define(result, varies) : kNone);
      if (fresh) memoryOf(result)->invented |= invented;
      if (fresh && leavesBlank(node) && !isSharded(result))
        memoryOf(result)->blank = static_cast<int>(graph_.nodes.size());
    });
  }
  append(std::move(node));
}

SHARDWRIGHT_RECORD_IMPL(_, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&recordCall>()); }

}  // namespace shardwright::passes
