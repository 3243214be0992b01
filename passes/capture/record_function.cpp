// Making a step: recording its function, and checking that the graph can stand for it.
#include <ATen/Context.h>

#include <span>
#include <unordered_set>

#include "passes/capture/repeated_draws.h"
#include "passes/ir/rewrite.h"
#include "passes/runtime/compiled_function.h"
#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/training/bundle.h"
#include "plugin/training/gradient.h"
#include "plugin/training/shared_random.h"

namespace shardwright::passes {
namespace {

// Autograd's own steps on plain tensors would go unseen, so tensors that need a gradient are recorded as
// sharded ones: on this mesh, if there is no other.
const Mesh& soloMesh() {
  static const Mesh& mesh = Mesh::define({{"solo", 1, 0, "", "cpu"}}, {0});
  return mesh;
}

const void* memoryId(const Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

std::unordered_map<const void*, int> countByMemory(const Tensors& tensors) {
  std::unordered_map<const void*, int> counts;
  for (const Tensor& tensor : tensors)
    if (tensor.has_storage()) ++counts[memoryId(tensor)];
  return counts;
}

}  // namespace

CompiledFunction::CompiledFunction(const Tensors& inputs) : mesh_(&soloMesh()) {
  auto sharing = countByMemory(inputs);
  std::unordered_map<const Bundle*, int> bundles;
  for (const Tensor& input : inputs) {
    Form& form = inputs_.emplace_back();
    if (input.layout() != at::kStrided || input.is_nested() || input.is_quantized() || input.is_meta() ||
        input.key_set().has(c10::DispatchKey::Python) || !input.has_storage()) {
      cause_ = "an input is a sparse, nested, quantized or meta tensor, or a subclass";
      continue;
    }
    form.sharesMemory = sharing[memoryId(input)] > 1;
    form.learned =
        input.requires_grad() || (isSharded(input) && valueOf(input).record().weight == Weight::Parameter);
    if (!isSharded(input)) continue;
    form.layout = valueOf(input).layout();
    if (const auto& state = valueOf(input).record().parameter;
        state && state->bundle && state->bundle->size() > 1) {
      const int number = bundles.try_emplace(state->bundle.get(), bundles.size() + 1).first->second;
      form.bundle = state->bundle->role() == Bundle::Role::Outer ? -number : number;
    }
    form.sharesMemory |=
        !valueOf(input).isRoot() || form.layout->hasPending() || !input.is_non_overlapping_and_dense();
    if (mesh_ != &soloMesh() && mesh_ != &form.layout->mesh()) cause_ = "its inputs are on different meshes";
    mesh_ = &form.layout->mesh();
  }
  collectiveMesh_ = mesh_;
}

Recorder& CompiledFunction::recorder() const {
  if (!recorder_) refuse("this step is not recording. Call begin first.");
  return *recorder_;
}

Tensors CompiledFunction::begin(const Tensors& inputs, bool global) {
  if (!cause_.empty()) refuse(cause_);
  Tensors pieces = ownPieces(inputs);
  std::unordered_set<const void*> seen;
  standIns_.clear();
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Tensor& input = inputs[k];
    // Two inputs that share memory today may not do so tomorrow.
    pieces[k] = pieces[k].variable_data();
    if (!seen.insert(memoryId(pieces[k])).second) pieces[k] = pieces[k].clone();
    const bool tracked = input.requires_grad() && at::GradMode::is_enabled() && !global;
    // A new value has no gather to share with earlier calls, which the graph could not repeat.
    Tensor standIn = isSharded(input) ? wrap(pieces[k], inputs_[k].layout, input.strides())
                     : tracked        ? wrapWhole(pieces[k], *mesh_)
                                      : pieces[k];
    if (isSharded(standIn)) valueOf(standIn).record().pinned = true;
    if (isSharded(input)) {
      const Record& real = valueOf(input).record();
      Record& own = valueOf(standIn).record();
      std::tie(own.weight, own.gradientSumType, own.gatherType, own.sumType) =
          std::tie(real.weight, real.gradientSumType, real.gatherType, real.sumType);
      own.excerpt = excerptOf(input);
    }
    if (tracked) standIn.set_requires_grad(true);
    // No operator will see the real tensor, and its gradient needs the same care as in eager code.
    if (tracked && isSharded(input)) watchGradient(input);
    standIns_.push_back(std::move(standIn));
  }

  std::unordered_set<at::Device> devices{at::kCPU};
  for (const Tensor& input : inputs) devices.insert(input.device());
  for (const at::Device device : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generators_.emplace_back(generator, generator.get_state());
  }
  if (SharedRandom::isNeeded(*mesh_)) sharedRandom_ = std::make_shared<SharedRandom>(*mesh_);
  recorder_ = std::make_unique<Recorder>(global ? Recorder::Level::Global : Recorder::Level::Rank,
                                         global ? standIns_ : pieces);
  return standIns_;
}

void CompiledFunction::takeKeptCopies(const Tensors& inputs) {
  const auto copies = std::make_shared<Tensors>();
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (!isSharded(inputs[k]) || !valueOf(inputs[k]).isRoot()) continue;
    if (const auto& state = valueOf(inputs[k]).record().parameter; !state || !state->keepsCopy) continue;
    stateOf(valueOf(standIns_.at(k))).copyAsInput = [this, k, copies, parameter = inputs[k]](
                                                        const LayoutPtr& layout, at::ScalarType dtype) {
      const KeptCopy copy{k, layout, dtype};
      const auto place = std::ranges::find(kept_, copy) - kept_.begin();
      if (place == std::ssize(kept_)) {
        const Unrecorded fromOutside;
        kept_.push_back(copy);
        copies->push_back(copy.fetch(parameter));
        recorder().graph().inputs.push_back(recorder().declare(copies->back()));
      }
      return (*copies)[place];
    };
  }
}

void CompiledFunction::abandon() {
  for (const Tensor& standIn : standIns_)
    if (isSharded(standIn) && valueOf(standIn).record().parameter)
      stateOf(valueOf(standIn)).copyAsInput = nullptr;
  recorder_.reset();
  sharedRandom_.reset();
  for (auto& [generator, state] : std::exchange(generators_, {})) generator.set_state(state);
  standIns_.clear();
}

std::string CompiledFunction::layOut(const Tensors& inputs, const Shape& free, bool wantsText) {
  const Graph graph = std::move(recorder().graph());
  abandon();
  std::vector<LayoutPtr> layouts(graph.types.size());
  for (size_t k = 0; k < inputs_.size(); ++k) layouts[graph.inputs[k]] = inputs_[k].layout;
  // Results of sw.reshard come from outside the recording, and are annotations too.
  for (const auto& [value, tensor] : graph.constants)
    if (isSharded(tensor)) layouts[value] = valueOf(tensor).lastLayout();
  propagate(graph, *mesh_, free, layouts);

  std::string report = wantsText ? "# before propagate\n" + graphText(graph) + "# after propagate\n" : "";
  for (const int64_t k : free) {
    const LayoutPtr& layout = layouts[graph.inputs[k]];
    if (layout == inputs_[k].layout || !valueOf(inputs[k]).isRoot()) continue;
    if (wantsText) report += text("%", k, " becomes ", describe(inputs[k]), " -> ", shapeText(*layout), "\n");
    valueOf(inputs[k]).swapIn({copyInOrder(obtain(inputs[k], layout), inputs[k].strides()), layout});
    const at::AutoGradMode tracking(true);
    watchGradient(inputs[k]);
  }
  return report;
}

MaybeTensors CompiledFunction::endForward(const Tensors& outputs) {
  Recorder& recording = recorder();
  if (!std::ranges::all_of(standIns_, &Tensor::is_leaf))
    recording.cannotRecord("it writes values that need a gradient to an input");
  auto sharing = countByMemory(outputs);
  const auto ofInputs = countByMemory(standIns_);
  for (const Tensor& output : outputs) {
    Form& form = outputs_.emplace_back();
    if (!output.has_storage() || output.layout() != at::kStrided) refuse("an output is no dense tensor");
    const auto same =
        std::ranges::find_if(standIns_, [&](const Tensor& input) { return input.is_same(output); });
    if (same != standIns_.end() && !output.requires_grad())
      form.input = static_cast<int>(same - standIns_.begin());
    // The rank's graph would not show a view whose piece is a copy.
    if (form.input == kNone && ofInputs.contains(memoryId(output)))
      recording.cannotRecord("an output is a view of an input");
    form.sharesMemory = sharing[memoryId(output)] > 1;
    if (!output.requires_grad()) constantOutputs.push_back(std::ssize(outputs_) - 1);
    Tensor piece = output;
    if (isSharded(output)) {
      Value& value = valueOf(output);
      piece = pieceOf(output);
      form.strides = output.strides();
      if (value.isIrregular() || value.isDetached()) {
        form.strides = denseStrides(output.sizes(), output.strides());
        piece = inOrder(piece, form.strides);
      }
      if (form.sharesMemory && (value.isIrregular() || value.isDetached() || layoutOf(output)->hasPending()))
        recording.cannotRecord("two outputs are views of one tensor that could not stay views");
      if (&layoutOf(output)->mesh() != &soloMesh()) form.layout = layoutOf(output);
      form.pinned = value.record().pinned;
      form.excerpt = excerptOf(output);
    }
    recording.graph().outputs.push_back(recording.valueFor(piece));
  }

  MaybeTensors cotangents(outputs.size());
  if (constantOutputs.size() == outputs.size()) return cotangents;
  // Where a function returns a loss, that is what backward starts from.
  const auto isLoss = [](const Tensor& output) { return output.requires_grad() && output.numel() == 1; };
  const bool hasLoss = std::ranges::any_of(outputs, isLoss);
  recording.startBackward();
  const Unrecorded fromOutside;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const Tensor& output = outputs[k];
    Form form{outputs_[k].layout ? outputs_[k].layout->settled() : nullptr};
    form.present = !hasLoss || isLoss(output);
    if (expected_.size() == outputs.size()) form = expected_[k];
    form.present &= output.requires_grad();
    form.strides = denseStrides(output.sizes(), output.strides());
    int value = kNone;
    if (form.present) {
      const at::IntArrayRef sizes = form.layout ? form.layout->localShape() : output.sizes();
      const Tensor piece = emptyInOrder(sizes, form.strides, output.options()).zero_();
      value = recording.declare(piece);
      cotangents[k] = form.layout         ? wrap(piece, form.layout, form.strides)
                      : isSharded(output) ? wrapWhole(piece, soloMesh())
                                          : piece;
    }
    recording.graph().cotangents.push_back(value);
    cotangents_.push_back(std::move(form));
  }
  return cotangents;
}

void CompiledFunction::endBackward(const MaybeTensors& gradients) {
  Recorder& recording = recorder();
  for (size_t k = 0; k < gradients.size(); ++k) {
    Form& form = gradients_.emplace_back();
    form.present = gradients[k] && gradients[k]->defined();
    int value = kNone;
    if (form.present) {
      if (gradients[k]->layout() != at::kStrided) refuse("a gradient is sparse");
      const Tensor gradient = inputs_.at(k).layout ? *gradients[k] : gathered(*gradients[k]);
      if (isSharded(gradient)) {
        form.layout = layoutOf(gradient);
        form.sumType = valueOf(gradient).record().sumType;
      }
      form.strides = denseStrides(gradient.sizes(), gradient.strides());
      value = recording.valueFor(inOrder(form.layout ? pieceOf(gradient) : gradient, form.strides));
    }
    recording.graph().gradients.push_back(value);
  }
  recording.graph().gradients.resize(recording.graph().inputs.size(), kNone);
}

// The caller may write to what it gets, and autograd keeps a gradient's memory as the parameter's .grad.
void CompiledFunction::giveOwnMemory(Graph& whole, std::string& refusal) const {
  Rewrite graph(whole);
  const auto copy = [&](int& value, bool backward) {
    const Type& type = graph.type(value);
    const at::DimVector strides = denseStrides(type.sizes, type.strides);
    const int own = graph.add({type.dtype, type.sizes, Shape(strides.begin(), strides.end())});
    Node clone = makeNode("aten::clone", {Argument::of(std::exchange(value, own))}, {own});
    clone.backward = backward;
    graph.insert(graph.end(backward), std::move(clone));
  };
  for (size_t k = 0; k < whole.outputs.size(); ++k) {
    if (outputs_[k].input != kNone || !graph.isOutside(whole.outputs[k])) continue;
    if (std::ranges::count(std::span(whole.inputs).first(inputs_.size()), graph.storage(whole.outputs[k])) >
        0)
      refusal = "an output is a view of an input";
    copy(whole.outputs[k], false);
  }
  std::unordered_set<int> taken;
  for (int& value : whole.gradients)
    if (value != kNone && (graph.producer(graph.storage(value)) < graph.begin(true) ||
                           !taken.insert(graph.storage(value)).second))
      copy(value, true);
  graph.commit();
}

void CompiledFunction::studyEffects(Graph& whole, std::string& refusal) {
  const Rewrite graph(whole);
  for (size_t k = 0; k < inputs_.size(); ++k) {
    const bool counted = isSharded(standIns_[k]) && valueOf(standIns_[k]).record().writes > 0;
    const int last = graph.lastWrite(whole.inputs[k]);
    if (counted || last != kNone) {
      written.push_back(static_cast<int64_t>(k));
      if (inputs_[k].sharesMemory)
        refusal = "it writes to an input that is a view, a pending sum or passed twice";
      if (last >= graph.begin(true)) refusal = "it writes to an input in backward";
    }
  }
  for (Node& node : whole.nodes) {
    random |= node.isRandom();
    if (!node.isCollective()) continue;
    const Axis& used = node.axis();
    byHand_ |= used.mesh != mesh_->name;
    if (collectiveMesh_ == &soloMesh()) collectiveMesh_ = &Mesh::named(used.mesh);
    // A sub-mesh shares its axes with the whole, and a graph names one mesh.
    const auto same = [&](const Axis& own) {
      return own.name == used.name && own.size == used.size && own.group == used.group;
    };
    if (std::ranges::none_of(collectiveMesh_->axes, same)) refusal = "it communicates on two meshes";
    node.args[1] = Argument::fixed(collectiveMesh_->name);
  }
}

void CompiledFunction::describeInputs(Graph& graph) const {
  for (size_t k = 0; k < graph.inputs.size(); ++k) {
    const Form form =
        k < inputs_.size() ? inputs_[k] : Form{.layout = kept_[k - inputs_.size()].layout, .learned = true};
    Type& type = graph.types[graph.inputs[k]];
    type.bundle = form.bundle;
    type.exact = !form.learned && type.dims() == 1 && at::isFloatingType(type.dtype);
    for (int a = 0; a < collectiveMesh_->rank(); ++a)
      if (byHand_ || (form.layout && !(*form.layout)[a].isWhole()))
        type.varies.push_back(collectiveMesh_->axes[a].name);
  }
}

void CompiledFunction::findRereads() {
  Graph whole = executor_->graph();
  const Rewrite graph(whole);
  std::unordered_set<int> read;
  for (const int value : executor_->saved()) read.insert(graph.storage(value));
  // Backward needs a parameter unchanged if it reads its copy, as it does in eager code.
  for (size_t k = 0; k < kept_.size(); ++k)
    if (read.contains(whole.inputs[inputs_.size() + k])) read.insert(whole.inputs[kept_[k].input]);
  std::vector<int> values(whole.inputs.begin(), whole.inputs.begin() + std::ssize(inputs_));
  values.insert(values.end(), whole.outputs.begin(), whole.outputs.end());
  Shape own;
  for (const int value : values) own.push_back(read.contains(graph.storage(value)) ? 1 : 0);
  // A rank with an empty piece reads nothing, but must raise with the others.
  const std::vector<Shape> all = fromAllRanks(own, *collectiveMesh_);
  for (int64_t k = 0; k < std::ssize(values); ++k)
    if (std::ranges::any_of(all, [&](const Shape& flags) { return flags[k] != 0; }) &&
        std::ranges::count(written, k) == 0)
      reread.push_back(k);
}

void CompiledFunction::scheduleKeptCopies() {
  if (kept_.empty()) return;
  Graph whole = executor_->graph();
  const Rewrite graph(whole);
  const Shape collectives = whole.collectivesBefore();
  size_t digest = 0;
  int due = graph.end(false);
  for (size_t k = kept_.size(); k-- > 0;) {
    if (const Values& users = graph.users(whole.inputs[inputs_.size() + k]); !users.empty())
      due = std::min(due, users.front());
    if (std::ranges::count(written, kept_[k].input) > 0) due = 0;
    kept_[k].due = due;
    digest = mixed(digest, collectives[due]);
  }
  // The gathers must keep one order with the graph's own collectives on all ranks.
  if (!ranksAgree(digest, *mesh_))
    for (KeptCopy& copy : kept_) copy.due = 0;
}

std::string CompiledFunction::finish(std::string refusal, const std::vector<std::string>& passes, bool logs) {
  const traffic::Cause cause("shardwright::compile");
  const traffic::Diversion onlyComparisons;
  Graph graph;
  if (recorder_ && refusal.empty()) refusal = recorder_->refusal();
  if (refusal.empty()) {
    graph = std::move(recorder().graph());
    if (!settleRepeatedDraws(graph)) refusal = "it draws random numbers in backward";
    studyEffects(graph, refusal);
    describeInputs(graph);
    giveOwnMemory(graph, refusal);
  }
  abandon();
  static std::atomic<int64_t> finished{0};
  const std::vector<Shape> verdicts =
      fromAllRanks({refusal.empty() ? 0 : 1, random, ++finished}, *collectiveMesh_);
  label_ = static_cast<uint64_t>(verdicts[0][2]);
  for (const Shape& verdict : verdicts) {
    if (refusal.empty() && verdict[0] != 0) refusal = "another rank cannot record it";
    random |= verdict[1] != 0;
  }
  if (!refusal.empty()) return refusal;
  rewrites_ = runPasses(graph, {passes, collectiveMesh_, logs ? &log : nullptr});
  if (std::ranges::count(passes, "overlap") > 0) {
    std::vector<LayoutPtr> layouts;
    std::ranges::transform(gradients_, std::back_inserter(layouts), &Form::layout);
    portions = portionsOf(graph, layouts, *mesh_);
  }
  executor_.emplace(std::move(graph));
  findRereads();
  scheduleKeptCopies();
  return "";
}

}  // namespace shardwright::passes
