#include "plugin/dispatch/call_subject.h"

#include <span>

#include "plugin/comm/recording.h"
#include "plugin/dispatch/checked_call.h"
#include "plugin/dispatch/readings.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/overwrites.h"
#include "plugin/training/model_calls.h"
#include "plugin/training/replica_hashes.h"
#include "plugin/training/shared_random.h"

namespace shardwright {

struct Uncompared {
  /// The operator that took the first of them.
  const char* op;
  /// The parameter that had last entered its other operands.
  uint64_t source;
  /// Each with the axes along which the ranks must agree. Empty once they have been compared.
  std::vector<std::pair<Tensor, unsigned>> tensors;
  /// They have entered an ordinary call of a model, and go to the backlog with no meeting of their own.
  bool later = false;
};

namespace {

using UncomparedPtr = std::shared_ptr<Uncompared>;

// A sum of losses over many steps keeps only the latest.
constexpr size_t kMaxUncompared = 16;
constexpr unsigned kEveryAxis = ~0U;

bool isData(const Invocation::Slot& slot) {
  return slot.value == nullptr && !slot.written && !slot.tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// A Python number that scales a loss, as a count of tokens does.
bool scalesLoss(const Invocation& invocation) {
  const auto& slots = invocation.slots;
  return invocation.traits.scales && slots.size() == 2 && slots[0].tensor.requires_grad() &&
         slots[0].tensor.numel() == 1 && slots[1].tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

void compareNow(Uncompared& plain, const Mesh& mesh) {
  if (plain.later) {
    for (const auto& [tensor, axes] : std::exchange(plain.tensors, {}))
      readings::noteTensor(mesh, plain.op, tensor);
    return;
  }
  std::map<unsigned, std::vector<Tensor>> byAxes;
  for (auto& [tensor, axes] : std::exchange(plain.tensors, {})) byAxes[axes].push_back(std::move(tensor));
  for (const auto& [axes, tensors] : byAxes) {
    const bool isNumber = std::ranges::all_of(
        tensors, [](const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); });
    const char* beside = plain.source >= Provenance::kOfModel ? "a model's tensor" : "a sharded one";
    requireAlike(
        tensors,
        {.mesh = mesh,
         .name = axes != kEveryAxis ? "a replica of what sw.shard was given"
                                    : text(isNumber ? "a number" : "a plain tensor", " that ", plain.op,
                                           " took beside ", beside),
         .axes = axes,
         .restart = readings::callOn(mesh) == readings::Call::Thorough,
         .site = plain.source >= Provenance::kOfModel ? plain.source : 0},
        isNumber ? "The loss is the whole batch's, so scale it alike on all ranks: by the whole batch's "
                   "count, not by a rank's own."
                 : "A plain tensor counts as replicated. If each rank has its own batch or labels, join "
                   "them with sw.from_local(batch, mesh, \"S0\"); otherwise give all ranks the same data.");
  }
}

UncomparedPtr keepingLatest(Uncompared plain) {
  if (plain.tensors.size() > kMaxUncompared)
    plain.tensors.erase(plain.tensors.begin(), plain.tensors.end() - kMaxUncompared);
  return plain.tensors.empty() ? nullptr : std::make_shared<Uncompared>(std::move(plain));
}

// A sample keeps no memory alive, and does not change with a later write.
void addPlainOperands(Uncompared& plain, const Invocation& invocation, bool withSingles, bool samples) {
  for (const auto& slot : invocation.slots) {
    if (!isData(slot) || (!withSingles && slot.tensor.numel() <= 1) || isUnread(invocation, slot)) continue;
    if (Tensor kept = samples ? sampleOf(slot.tensor) : slot.tensor.tensor_data(); kept.defined())
      plain.tensors.emplace_back(std::move(kept), kEveryAxis);
  }
}

// Operators on tensors of no model send nothing that their rules do not ask for. Their results carry the
// replicated operands along until they are read.
UncomparedPtr carriedAlong(const Invocation& invocation, bool hasPlain) {
  c10::SmallVector<const UncomparedPtr*, 2> earlier;
  for (const auto& slot : invocation.slots) {
    const UncomparedPtr* own =
        slot.value != nullptr && !slot.written ? &slot.value->record().provenance.uncompared : nullptr;
    if (own != nullptr && *own && !(*own)->later && !(*own)->tensors.empty() &&
        (earlier.empty() || *earlier.back() != *own))
      earlier.push_back(own);
  }
  if (!hasPlain && earlier.size() < 2) return earlier.empty() ? nullptr : *earlier[0];
  Uncompared plain{invocation.traits.name, 0};
  for (const UncomparedPtr* list : earlier) {
    for (const auto& entry : (*list)->tensors) {
      if (entry.second == kEveryAxis) plain.op = (*list)->op;
      const auto isKnown = [&](const auto& other) { return other.first.is_same(entry.first); };
      if (std::ranges::none_of(plain.tensors, isKnown)) plain.tensors.push_back(entry);
    }
  }
  // What is written in place is mostly loaded, and each rank needs only its own part of that.
  if (!invocation.traits.writes) addPlainOperands(plain, invocation, true, true);
  return keepingLatest(std::move(plain));
}

// One rank alone may compute on whole tensors, to log a metric say. So there the comparison is put off until
// backward, and is returned. That may come even without grad mode, as for a custom autograd function.
UncomparedPtr compareOrPutOff(const Invocation& invocation, uint64_t source, readings::Call call) {
  const bool inCall = call != readings::Call::None, later = call == readings::Call::Ordinary;
  const Traits& traits = invocation.traits;
  const bool tracked =
      at::GradMode::is_enabled() &&
      std::ranges::any_of(invocation.slots, [](const auto& slot) { return slot.tensor.requires_grad(); });
  // An optimizer's lists mix plain and sharded parameters, and the model's next call looks into what is
  // loaded.
  if (!tracked && (traits.writes || std::string_view(traits.name).starts_with("aten::_foreach")))
    return nullptr;
  Uncompared plain{.op = traits.name, .source = source, .later = later};
  addPlainOperands(plain, invocation, tracked, inCall && !later);
  for (const auto& slot : invocation.slots) {
    if (slot.value == nullptr || !(tracked || inCall || invocation.whole)) continue;
    if (const UncomparedPtr& earlier = slot.value->record().provenance.uncompared;
        earlier && !earlier->tensors.empty()) {
      if (earlier->later && !invocation.whole) compareNow(*earlier, *invocation.mesh);
      if (earlier->later != later || earlier->tensors.empty()) continue;
      if (earlier->source != 0) plain.op = earlier->op;
      plain.tensors.insert(plain.tensors.end(), earlier->tensors.begin(), earlier->tensors.end());
    }
  }
  if (!invocation.whole) compareNow(plain, *invocation.mesh);
  if (!inCall && scalesLoss(invocation)) plain.tensors.emplace_back(invocation.slots[1].tensor, kEveryAxis);
  return keepingLatest(std::move(plain));
}

// A model's call looks for such parameters itself.
void requireValues(const Invocation& invocation) {
  for (const auto& slot : invocation.slots)
    if (slot.value != nullptr && isBlank(slot.value->record()) && !isUnread(invocation, slot))
      refuse(invocation.traits.name,
             " reads a parameter that nothing has filled since the model left the meta device. Call "
             "sw.initialize, sw.load_pretrained or sw.load first.");
}

double logSumOfScalars(const Invocation& invocation) {
  double sum = 0;
  const auto add = [&](const IValue& value) {
    if (value.isDouble() && std::isnormal(value.toDouble())) sum += std::log(std::abs(value.toDouble()));
  };
  for (const IValue& argument : std::span(invocation.stack).subspan(invocation.first)) {
    add(argument);
    if (argument.isList() && !argument.isTensorList()) std::ranges::for_each(argument.toListRef(), add);
  }
  return sum;
}

void noteWrites(const Invocation& invocation, const UncomparedPtr& uncompared) {
  const auto* const feeder = std::ranges::find_if(invocation.slots, [&](const auto& slot) {
    return isData(slot) && slot.tensor.dim() > 0 && slot.element < 0;
  });
  std::optional<double> scalars;
  for (const auto& slot : invocation.slots) {
    if (!slot.written || slot.value == nullptr) continue;
    Record& record = slot.value->record();
    if (record.weight == Weight::Parameter) {
      if (!scalars) scalars = logSumOfScalars(invocation);
      noteEdit(*slot.value, feeder != invocation.slots.end() ? feeder->tensor : Tensor(), *scalars);
    }
    // One rank alone may write to a replica what it holds already.
    if (!invocation.whole && !inBackward() && record.provenance.maker != Provenance::kGradient) {
      record.provenance.call = Provenance::callsOn(*invocation.mesh);
      record.provenance.contents = invocation.traits.digest;
    }
    if (uncompared || !record.provenance.isOfModel()) record.provenance.uncompared = uncompared;
    if (const c10::FunctionSchema& schema = invocation.traits.op.schema(); record.writes >= kBlankStamp)
      noteOverwrite(slot.tensor, schema.name(), schema.arguments()[slot.arg].is_out());
  }
}

// Outside a model's call, where nothing else compares them. On an accelerator fractions may differ by
// rounding.
uint64_t hashOfNumbers(const Invocation& invocation) {
  uint64_t hash = 0;
  for (const auto& slot : invocation.slots) {
    if (!slot.tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (const at::Scalar number = numberIn(slot.tensor);
        number.isIntegral(true) || invocation.mesh->axes[0].device == "cpu")
      hash += mixed(1, std::bit_cast<uint64_t>(number.toComplexDouble().real()));
  }
  return hash;
}

}  // namespace

void noteUncomparedReplicas(const Tensor& sharded) {
  const unsigned axes = replicatedAxes(*layoutOf(sharded));
  if (axes == 0 || SharedRandom::isOpen() || isRecording() || isVirtual(layoutOf(sharded)->mesh())) return;
  if (const Tensor sample = sampleOf(pieceOf(sharded)); sample.defined())
    valueOf(sharded).record().provenance.uncompared =
        std::make_shared<Uncompared>(Uncompared{"sw.shard", 0, {{sample, axes}}});
}

void compareBeforeReading(const Tensor& tensor) {
  const Provenance& own = valueOf(tensor).record().provenance;
  if (own.uncompared && !own.isOfModel() && !valueOf(tensor).layout()->isWhole() && !isRecording() &&
      !inBackward())
    compareNow(*own.uncompared, valueOf(tensor).lastLayout()->mesh());
}

CallSubject::CallSubject(const Invocation& invocation) {
  if (Subject::current() != nullptr) return;
  const Traits& traits = invocation.traits;
  Provenance results{.maker = traits.digest};
  uint64_t label = traits.digest, size = 0, parameter = 0;
  bool plain = false, putOff = false, filled = false;
  for (const auto& slot : invocation.slots) {
    plain |= isData(slot);
    if (slot.value == nullptr) continue;
    const Record& record = slot.value->record();
    const Provenance& own = record.provenance.use();
    label = mixed(label, own.source + own.maker);
    size = mixed(size + slot.value->offset(), slot.tensor.numel());
    results.inherit(own);
    if (record.weight == Weight::Parameter) parameter = std::max(parameter, own.source);
    putOff |= own.uncompared != nullptr;
    filled |= record.weight != Weight::Parameter && !isBlank(record);
  }
  if (parameter != 0) results.source = parameter;
  const readings::Call call = readings::callOn(*invocation.mesh);
  if (call == readings::Call::None && !inBackward()) {
    results.contents += hashOfNumbers(invocation);
    if (!invocation.whole && !traits.writes) label += results.particulars(*invocation.mesh);
  } else {
    results.beginAnew(*invocation.mesh);
  }

  if (traits.keepsGradients && invocation.slots[0].value != nullptr && inBackward())
    results = invocation.slots[0].value->record().provenance;
  if (putOff && inBackward()) {
    for (const auto& slot : invocation.slots)
      if (slot.value != nullptr && slot.value->record().provenance.uncompared &&
          slot.value->record().provenance.isOfModel())
        compareNow(*slot.value->record().provenance.uncompared, *invocation.mesh);
  }
  const auto isLive = [&] { return !isRecording() && !isVirtual(*invocation.mesh) && !inBackward(); };
  const bool ofModel = results.isOfModel();
  const bool unchecked = (plain || putOff || (ofModel && (traits.seeded || scalesLoss(invocation)))) &&
                         !SharedRandom::isOpen() && isLive();
  // A graph's numbers show only as it is recorded, and a new number makes a new graph.
  if (call != readings::Call::None && !inBackward()) readings::noteNumbers(invocation);
  const bool inCall = (plain || putOff) && call != readings::Call::None && isLive();
  followsModel_ = ofModel && unchecked;
  const bool takesBatch = filled && parameter != 0 && !SharedRandom::isOpen() && isLive();
  if (((followsModel_ && plain) || takesBatch) && !traits.writes) requireValues(invocation);
  if ((unchecked || inCall) && !traits.isView)
    results.uncompared =
        ofModel || call == readings::Call::Ordinary
            ? compareOrPutOff(invocation, results.source, inCall ? call : readings::Call::None)
            : carriedAlong(invocation, plain);
  if (traits.writes) noteWrites(invocation, results.uncompared);
  subject_.emplace(label, static_cast<int64_t>(size), std::move(results));
}

}  // namespace shardwright
