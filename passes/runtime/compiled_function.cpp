// Running a step: from tensors to pieces, through the graph, and back.
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "passes/runtime/compiled_function.h"
#include "plugin/comm/traffic.h"
#include "plugin/dispatch/readings.h"
#include "plugin/layout/error.h"
#include "plugin/training/buckets.h"
#include "plugin/training/gathered_parameters.h"
#include "plugin/training/parameter_history.h"
#include "plugin/training/replica_hashes.h"
#include "plugin/training/shared_random.h"

namespace shardwright::passes {
namespace {

bool exists(const std::optional<Tensor>& tensor) { return tensor && tensor->defined(); }

Tensors existing(const MaybeTensors& tensors) {
  Tensors found;
  for (const std::optional<Tensor>& tensor : tensors)
    if (exists(tensor)) found.push_back(*tensor);
  return found;
}

// Within a model's call, the ranks have compared their batches and generators already.
bool takesModelsOutsideIt(const Tensors& inputs, const Mesh& mesh) {
  return !SharedRandom::isOpen() && !inBackward() && !isVirtual(mesh) &&
         std::ranges::any_of(inputs, [](const Tensor& input) {
           return isSharded(input) && valueOf(input).record().provenance.isOfModel();
         });
}

}  // namespace

Excerpt excerptOf(const Tensor& tensor) {
  const Excerpt own = !tensor.is_non_overlapping_and_dense()        ? Excerpt::Strided
                      : tensor.storage_offset() != 0                ? Excerpt::Shifted
                      : tensor.nbytes() < tensor.storage().nbytes() ? Excerpt::Start
                                                                    : Excerpt::None;
  return std::max(own, valueOf(tensor).record().excerpt);
}

int64_t signatureOf(const Tensors& inputs) {
  uint64_t hash = 0;
  const auto mix = [&](auto... words) {
    ((hash = c10::twang_mix64(hash + static_cast<uint64_t>(words))), ...);
  };
  mix(at::GradMode::is_enabled(), c10::InferenceMode::is_enabled());
  for (const at::DeviceType device : {at::kCPU, at::kCUDA})
    if (at::autocast::is_autocast_enabled(device)) mix(device, at::autocast::get_autocast_dtype(device));
  std::unordered_map<const void*, size_t> firstWithMemory;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Tensor& input = inputs[k];
    mix(input.scalar_type(), input.device().type(), input.get_device(), input.requires_grad(),
        input.key_set().has(c10::DispatchKey::Python), input.is_conj(), input.is_neg());
    if (input.layout() != at::kStrided || input.is_nested() || !input.has_storage()) continue;
    mix(input.dim(), firstWithMemory.try_emplace(input.storage().unsafeGetStorageImpl(), k).first->second);
    for (int64_t d = 0; d < input.dim(); ++d)
      mix(input.sizes()[d], input.sizes()[d] > 1 ? input.strides()[d] : 0);
    if (!isSharded(input)) continue;
    Value& value = valueOf(input);
    const Record& record = value.record();
    // A step keeps its inputs' layouts alive, so an address stands for one layout.
    mix(reinterpret_cast<uintptr_t>(value.layout().get()), value.isRoot(), record.weight == Weight::Parameter,
        record.parameter && record.parameter->keepsCopy, excerptOf(input));
    for (const SumType& type : {record.gradientSumType, record.gatherType, record.sumType})
      mix(type.value_or(at::ScalarType::Undefined));
  }
  return static_cast<int64_t>(hash);
}

const Executor& CompiledFunction::executor() const {
  if (!executor_) refuse("this step has no graph. Record it first.");
  return *executor_;
}

Subject CompiledFunction::subjectOf(const Tensors& operands, bool backward) const {
  Provenance results{.maker = mixed(label_, backward ? 1 : 0)};
  for (const Tensor& operand : operands)
    if (isSharded(operand)) results.inherit(valueOf(operand).record().provenance.use());
  if (backward || readings::callOn(*mesh_) != readings::Call::None) results.beginAnew(*mesh_);
  return {mixed(results.maker, results.source), 0, results};
}

Tensor CompiledFunction::KeptCopy::fetch(const Tensor& parameter) const {
  const traffic::Cause cause("shardwright::compile");
  return gatheredCopy(valueOf(parameter), layout, dtype);
}

bool CompiledFunction::sharesRandom(const Tensors& inputs) const {
  return random && (SharedRandom::isNeeded(*mesh_) || takesModelsOutsideIt(inputs, *mesh_));
}

// Without gradients, one rank alone may compute on whole tensors, and an update may mix in plain state.
void CompiledFunction::compareInputs(const Tensors& inputs) const {
  const readings::Call call =
      inBackward() || isVirtual(*mesh_) ? readings::Call::None : readings::callOn(*mesh_);
  const bool inCall = call != readings::Call::None, thorough = call == readings::Call::Thorough;
  if (byHand_ || !(inCall || takesModelsOutsideIt(inputs, *mesh_))) return;
  const bool tracked = !cotangents_.empty();
  const auto isWhole = [](const Form& form) { return !form.layout || form.layout->isWhole(); };
  if (!tracked && ((!inCall && !written.empty()) || std::ranges::all_of(inputs_, isWhole))) return;
  Tensors plain;
  for (int64_t k = 0; k < std::ssize(inputs); ++k) {
    // What a model writes to may be a count of its rank's own work.
    if (isSharded(inputs[k]) || (inCall && std::ranges::count(written, k) > 0)) continue;
    call == readings::Call::Ordinary ? readings::noteTensor(*mesh_, "a compiled graph", inputs[k])
                                     : plain.push_back(inputs[k].tensor_data());
  }
  if (plain.empty()) return;
  requireAlike(
      plain,
      {.mesh = *mesh_,
       .name = "a plain tensor that a compiled function took beside a model's",
       .restart = thorough},
      "A plain tensor counts as replicated. If each rank has its own batch or labels, join them with "
      "sw.from_local(batch, mesh, \"S0\"); otherwise give all ranks the same data.");
}

Tensors CompiledFunction::inputPieces(const Tensors& inputs) const {
  Tensors pieces = ownPieces(inputs);
  for (const KeptCopy& copy : kept_) pieces.push_back(copy.fetch(inputs[copy.input]));
  return pieces;
}

Tensors CompiledFunction::ownPieces(const Tensors& inputs) const {
  if (inputs.size() != inputs_.size())
    refuse("this step takes ", inputs_.size(), " tensors, but got ", inputs.size(), ". Compile it again.");
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  Tensors pieces;
  pieces.reserve(inputs.size());
  for (size_t k = 0; k < inputs.size(); ++k) {
    const LayoutPtr now = isSharded(inputs[k]) ? layoutOf(inputs[k]) : nullptr;
    if (now != inputs_[k].layout) refuse("input ", k, " has changed its layout. Compile the step again.");
    pieces.push_back(now ? inOrder(pieceOf(inputs[k]), inputs[k].strides()) : inputs[k]);
  }
  return pieces;
}

std::tuple<Tensors, Tensors> CompiledFunction::wrapOutputs(const Tensors& inputs, Tensors results) const {
  if (traffic::isLogging())
    for (const std::string& name : rewrites_) traffic::remark("rewrite", name);
  for (const int64_t k : written) {
    if (isSharded(inputs[k])) valueOf(inputs[k]).written();
    if (!inputs[k].is_inference()) inputs[k].unsafeGetTensorImpl()->bump_version();
  }
  Tensors saved(results.begin() + std::ssize(outputs_), results.end());
  results.resize(outputs_.size());
  for (size_t k = 0; k < outputs_.size(); ++k) {
    const Form& form = outputs_[k];
    if (form.input != kNone) {
      results[k] = inputs[form.input];
      continue;
    }
    if (form.layout) {
      results[k] = wrap(c10::make_intrusive<Value>(Piece{results[k], form.layout}, form.strides, 0));
      valueOf(results[k]).record().pinned = form.pinned || form.sharesMemory;
      valueOf(results[k]).record().excerpt = form.excerpt;
    }
    // Autograd does not know that these share memory. It forbids writes to a view that a custom node returns.
    if (form.sharesMemory && !cotangents_.empty()) results[k] = results[k].alias();
  }
  return {std::move(results), std::move(saved)};
}

std::tuple<Tensors, Tensors> CompiledFunction::forward(const Tensors& inputs) const {
  const Subject subject = subjectOf(inputs, false);
  compareInputs(inputs);
  std::optional<SharedRandom> shared;
  if (sharesRandom(inputs)) shared.emplace(*mesh_);
  Tensors pieces = ownPieces(inputs);
  pieces.resize(inputs.size() + kept_.size());
  Executor::Progress progress = executor().beginForward(std::move(pieces));
  for (size_t k = 0; k < kept_.size(); ++k) {
    executor().advance(progress, kept_[k].due);
    progress.values[executor().graph().inputs[inputs.size() + k]] = kept_[k].fetch(inputs[kept_[k].input]);
  }
  return wrapOutputs(inputs, executor().endForward(std::move(progress)));
}

int64_t CompiledFunction::mismatch(const MaybeTensors& gradients) {
  int64_t worst = 0;
  expected_ = cotangents_;
  for (size_t k = 0; k < cotangents_.size(); ++k) {
    Form& form = expected_[k];
    form.present = exists(gradients.at(k)) && std::ranges::count(constantOutputs, k) == 0;
    if (form.present && form.layout) form.layout = pieceOn(*gradients[k], form.layout->mesh()).layout;
    if (form.layout != cotangents_[k].layout) worst = std::max<int64_t>(worst, 1);
    if (form.present != cotangents_[k].present) worst = 2;
  }
  return worst;
}

Tensors CompiledFunction::cotangentPieces(const MaybeTensors& gradients) const {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const traffic::Cause cause("shardwright::compile");
  Tensors pieces;
  for (size_t k = 0; k < cotangents_.size(); ++k) {
    const Form& form = cotangents_[k];
    if (!form.present) continue;
    if (!exists(gradients.at(k))) refuse("output ", k, " has no gradient. Compile the step again.");
    pieces.push_back(
        inOrder(form.layout ? obtain(*gradients[k], form.layout) : gathered(*gradients[k]), form.strides));
  }
  return pieces;
}

Tensor CompiledFunction::wrapGradient(size_t input, const Tensor& piece) const {
  const Form& form = gradients_.at(input);
  if (!form.layout) return piece;
  Tensor gradient = wrap(piece, form.layout, form.strides);
  valueOf(gradient).record().sumType = form.sumType;
  return gradient;
}

MaybeTensors CompiledFunction::wrapGradients(const Tensors& results) const {
  MaybeTensors gradients(inputs_.size());
  size_t next = 0;
  for (size_t k = 0; k < gradients_.size(); ++k)
    if (gradients_[k].present) gradients[k] = wrapGradient(k, results.at(next++));
  return gradients;
}

MaybeTensors CompiledFunction::backward(Tensors saved, const MaybeTensors& gradients) const {
  const Subject subject = subjectOf(existing(gradients), true);
  std::ranges::move(cotangentPieces(gradients), std::back_inserter(saved));
  return wrapGradients(executor().backward(std::move(saved)));
}

BackwardRun::BackwardRun(c10::intrusive_ptr<CompiledFunction> step, Tensors saved,
                         const MaybeTensors& gradients)
    : step_(std::move(step)) {
  const Subject subject = step_->subjectOf(existing(gradients), true);
  provenance_ = Subject::ofResults();
  std::ranges::move(step_->cotangentPieces(gradients), std::back_inserter(saved));
  progress_ = step_->executor().beginBackward(std::move(saved));
}

Tensors BackwardRun::next() {
  const Portion& portion = step_->portions.at(done_++);
  const std::vector<int>& values = step_->executor().graph().gradients;
  collectGradients();
  const Subject subject(mixed(provenance_.maker, provenance_.source), 0, provenance_);
  step_->executor().advance(progress_, portion.end);
  Tensors gradients;
  for (const int64_t k : portion.inputs)
    gradients.push_back(step_->wrapGradient(k, progress_.values[values[k]]));
  for (const int64_t k : portion.inputs) progress_.values[values[k]].reset();
  if (done_ == step_->portions.size()) progress_ = {};
  return gradients;
}

}  // namespace shardwright::passes
