// What Python and TorchScript see of the compiler: steps, saved ranks, and the passes on text.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <chrono>

#include "passes/runtime/saved.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"

namespace shardwright::passes {
namespace {

using Names = std::vector<std::string>;
using StepPtr = c10::intrusive_ptr<CompiledFunction>;

// Saved values change hands in a call of their own. Python can then let go of them before backward starts,
// which frees each at its last use.
Tensors& handedOver() {
  thread_local Tensors saved;
  return saved;
}

template <class F>
double secondsFor(const F& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::tuple<std::string, double> passesOnText(const std::string& source, const Names& names) {
  Graph graph = parseGraph(source);
  const double seconds = secondsFor([&] { runPasses(graph, {names}); });
  return {graphText(graph), seconds};
}

std::vector<std::tuple<std::string, bool, bool, bool, std::string>> passRecords() {
  decltype(passRecords()) records;
  for (const Pass& pass : allPasses())
    records.emplace_back(pass.name, pass.byDefault, pass.withInductor, pass.touchesCollectives, pass.summary);
  return records;
}

// An empty placement leaves an input free. Returns the inputs' placements, and then the outputs'.
std::tuple<Names, double> propagateOnText(const std::string& source, const std::string& name,
                                          const Names& placements) {
  const Graph graph = parseGraph(source);
  const Mesh& mesh = Mesh::named(name);
  if (placements.size() != graph.inputs.size())
    refuse("the graph has ", graph.inputs.size(),
           " inputs. Give placements for each, or '' to leave it free.");
  std::vector<LayoutPtr> layouts(graph.types.size());
  Shape free;
  for (int64_t k = 0; k < std::ssize(placements); ++k) {
    const int value = graph.inputs[k];
    placements[k].empty()
        ? free.push_back(k)
        : static_cast<void>(layouts[value] = parseLayout(placements[k], mesh, graph.types[value].sizes));
  }
  const double seconds = secondsFor([&] { propagate(graph, mesh, free, layouts); });
  Names found;
  for (const std::vector<int>* values : {&graph.inputs, &graph.outputs})
    for (const int value : *values)
      found.push_back(
          placementsText(layouts[value] ? *layouts[value] : *Layout::whole(mesh, graph.types[value].sizes)));
  return {found, seconds};
}

// For code that runs a graph by other means: collectives between begin() and end() only start.
struct Flight : torch::CustomClassHolder {
  Deferral::Steps steps;
  std::optional<Deferral> open;
  /// As in the executor, which another rank may be using for the same graph.
  std::optional<traffic::Cause> cause;
};

// Unlike as_strided, it does not depend on where the tensor starts in its storage.
Tensor restride(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t shift) {
  return tensor.as_strided(sizes, strides, tensor.storage_offset() + shift);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.class_<BackwardRun>("BackwardRun").def("next", &BackwardRun::next);
  m.class_<CompiledFunction>("Step")
      .def(torch::init<Tensors>())
      .def("begin", &CompiledFunction::begin)
      .def("take_kept_copies", &CompiledFunction::takeKeptCopies)
      .def("lay_out", &CompiledFunction::layOut)
      .def("learn_from", &CompiledFunction::learnFrom)
      .def("end_forward", &CompiledFunction::endForward)
      .def("end_backward", &CompiledFunction::endBackward)
      .def("finish", &CompiledFunction::finish)
      .def("met_error", &CompiledFunction::metError)
      .def("place_siblings", [](const StepPtr& step,
                                const Tensors& inputs) { placeSiblings(step->executor().graph(), inputs); })
      .def("abandon", &CompiledFunction::abandon)
      .def("forward", &CompiledFunction::forward)
      .def("mismatch", &CompiledFunction::mismatch)
      .def("hand_over", [](const StepPtr&, Tensors saved) { handedOver() = std::move(saved); })
      .def("backward",
           [](const StepPtr& step, const MaybeTensors& gradients) {
             return step->backward(std::exchange(handedOver(), {}), gradients);
           })
      .def("portions",
           [](const StepPtr& step) {
             std::vector<Shape> inputs;
             std::ranges::transform(step->portions, std::back_inserter(inputs), &Portion::inputs);
             return inputs;
           })
      .def("begin_backward",
           [](const StepPtr& step, const MaybeTensors& gradients) {
             return c10::make_intrusive<BackwardRun>(step, std::exchange(handedOver(), {}), gradients);
           })
      .def("mesh_to_share_random",
           [](const StepPtr& step, const Tensors& inputs) {
             return step->sharesRandom(inputs) ? step->mesh().name : std::string();
           })
      .def("mesh", [](const StepPtr& step) { return step->communicatesOn().name; })
      .def("compare_inputs", &CompiledFunction::compareInputs)
      .def("input_pieces", &CompiledFunction::inputPieces)
      .def("wrap_outputs",
           [](const StepPtr& step, const Tensors& inputs, Tensors results) {
             const Subject subject = step->subjectOf(inputs, false);
             return step->wrapOutputs(inputs, std::move(results));
           })
      .def("cotangent_pieces", &CompiledFunction::cotangentPieces)
      .def("wrap_gradients", &CompiledFunction::wrapGradients)
      .def("run",
           [](const StepPtr& step, const Tensors& pieces, bool backward) {
             return backward ? step->executor().backward(pieces) : step->executor().forward(pieces);
           })
      .def("facts",
           [](const StepPtr& step) {
             return std::tuple(step->written, step->reread, step->constantOutputs, step->random, step->log);
           })
      .def("text", [](const StepPtr& step) { return graphText(step->executor().graph()); });

  m.class_<SavedRank>("SavedRank")
      .def(torch::init<StepPtr, Tensors, Shape, Shape, Names, Tensors, Tensors>())
      .def("run", &SavedRank::run)
      .def("run_traceably", &SavedRank::runTraceably)
      .def("save_id", &SavedRank::saveId)
      .def("from_all_ranks", &SavedRank::ofAllRanks)
      .def_pickle([](const c10::intrusive_ptr<SavedRank>& saved) { return saved->state(); },
                  [](SavedRank::State state) { return c10::make_intrusive<SavedRank>(std::move(state)); });

  m.def(
      "admit(Tensor[] arguments, str mesh, int[] coordinates, int save_id, str graph, "
      "Tensor[] constants, str checksum) -> Tensor[]");
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta})
    m.impl("admit", key, &SavedRank::admit);

  m.def("after(Tensor tensor, Tensor[] earlier) -> Tensor");
  m.impl("after", c10::DispatchKey::CompositeExplicitAutograd,
         [](const Tensor& tensor, at::TensorList) { return tensor.clone(); });

  // The executor does the waiting; outside it, collectives have finished when they return.
  m.def("wait(Tensor[] tensors) -> ()");
  m.impl("wait", c10::DispatchKey::CompositeExplicitAutograd, [](at::TensorList) {});
  using Held = const c10::intrusive_ptr<Flight>&;
  m.class_<Flight>("Flight")
      .def(torch::init<>())
      .def("begin",
           [](Held flight) {
             flight->open.emplace(flight->steps);
             flight->cause.emplace("shardwright::compile");
           })
      .def("end",
           [](Held flight) {
             flight->open.reset();
             flight->cause.reset();
           })
      .def("wait", [](Held flight) { Deferral::run(flight->steps); });
  m.def("restride(Tensor(a) tensor, int[] sizes, int[] strides, int shift) -> Tensor(a)", restride);

  m.def("need_host(str what) -> bool", needHost);
  m.def("host_work() -> (int, int)", [] { return std::tuple(hostWork().reads, hostWork().others); });
  m.def("reads_end_recording(bool on) -> ()", [](bool on) { hostWork().readsEndRecording = on; });
  m.def("signature(Tensor[] inputs) -> int", signatureOf);
  m.def("passes() -> ((str, bool, bool, bool, str)[])", passRecords);
  m.def("run_passes(str graph, str[] names) -> (str, float)", passesOnText);
  m.def("propagate(str graph, str mesh, str[] placements) -> (str[], float)", propagateOnText);
}

}  // namespace shardwright::passes
