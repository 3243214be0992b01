#include "passes/runtime/saved.h"

#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"

namespace shardwright::passes {
namespace {

// The type of an argument that the graph does not use, which anything fits.
const Type kUnusedArgument = Type::dense(at::kBool, {0});

SavedRank::State stateOf(const CompiledFunction& step, const Tensors& inputs, const Shape& arguments,
                         const Shape& results) {
  const Graph& recorded = step.executor().graph();
  if (!recorded.cotangents.empty()) refuse("only a forward graph can be saved. Record it under no_grad.");
  Graph graph = recorded;
  for (Type& type : graph.types) type.exact = false;  // only passes need it, and the format has no such word
  graph.inputs.clear();
  graph.outputs.clear();
  for (const int64_t k : arguments)
    graph.inputs.push_back(k < 0 ? graph.add(kUnusedArgument) : recorded.inputs.at(k));
  for (const int64_t k : results) graph.outputs.push_back(recorded.outputs.at(k));
  const Tensors pieces = step.inputPieces(inputs);
  for (int64_t k = 0; k < std::ssize(pieces); ++k)
    if (std::ranges::count(arguments, k) == 0) graph.constants.emplace_back(recorded.inputs[k], pieces[k]);
  Tensors constants;
  constants.reserve(graph.constants.size());
  for (const auto& constant : graph.constants) constants.push_back(constant.second.detach().clone());

  const Mesh& mesh = step.communicatesOn();
  const Coordinates here = mesh.here();
  const bool alone = mesh.rank() == 1 && mesh.axes[0].size == 1 && mesh.axes[0].group.empty();
  return {SavedRank::kVersion, alone ? "" : mesh.name, Shape(here.begin(), here.end()), graphText(graph),
          constants};
}

Graph checkedGraph(const SavedRank::State& state) {
  const auto& [version, name, coordinates, source, constants] = state;
  if (version != SavedRank::kVersion)
    refuse("this module was saved in format ", version, ", but this library reads format ",
           SavedRank::kVersion, ". Save it again with this version of shardwright.");
  if (!name.empty()) {
    const Mesh* mesh = nullptr;
    try {
      mesh = &Mesh::named(name);
    } catch (const Refusal&) {
      refuse("this module was saved for the mesh ", name,
             ", which this job does not have. Create that mesh before "
             "loading it, or save it again on the mesh that you have.");
    }
    const Coordinates here = mesh->here();
    if (!std::ranges::equal(here, coordinates))
      refuse("this module was saved for the rank at ", shapeText(coordinates), " of mesh ", name,
             ", but this one is at ", shapeText(Shape(here.begin(), here.end())),
             ". Give each rank its own file.");
  }
  Graph graph = parseGraph(source);
  if (graph.constants.size() != constants.size())
    refuse("this module has lost some of its tensors. Save it again.");
  for (size_t k = 0; k < constants.size(); ++k) graph.constants[k].second = constants[k];
  return graph;
}

}  // namespace

SavedRank::SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs,
                     const Shape& arguments, const Shape& results)
    : SavedRank(stateOf(*step, inputs, arguments, results)) {}

SavedRank::SavedRank(State state) : state_(std::move(state)), executor_(checkedGraph(state_)) {}

Tensors SavedRank::run(const Tensors& arguments) const {
  const Graph& graph = executor_.graph();
  if (arguments.size() != graph.inputs.size())
    refuse("this module takes ", graph.inputs.size(), " tensors, but got ", arguments.size(),
           ". Pass those that it was saved with.");
  const at::NoGradGuard noGrad;
  Tensors pieces;
  for (size_t k = 0; k < arguments.size(); ++k) {
    const Type& type = graph.types[graph.inputs[k]];
    const Tensor piece = isSharded(arguments[k]) ? pieceOf(arguments[k]) : arguments[k];
    const bool used = !type.matches(kUnusedArgument);
    if (used && (piece.scalar_type() != type.dtype || piece.sizes() != at::IntArrayRef(type.sizes)))
      refuse("argument ", k, " of this module must be ", c10::getDtypeNames(type.dtype).first,
             shapeText(type.sizes), " on this rank, but is ", describe(piece),
             ". Pass that, or save the module again for this shape.");
    pieces.push_back(used ? inOrder(piece, type.strides) : piece);
  }
  return executor_.forward(std::move(pieces));
}

}  // namespace shardwright::passes
