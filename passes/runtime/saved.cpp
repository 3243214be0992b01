#include "passes/runtime/saved.h"

#include "passes/runtime/saved_format.h"
#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/from_pieces.h"

namespace shardwright::passes {

SavedRank::SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs,
                     const Shape& arguments, const Shape& results, const std::vector<std::string>& sized,
                     const Tensors& given, const Tensors& stored)
    : SavedRank(Contents::of(*step, inputs, arguments, results, sized, given, stored)) {}

SavedRank::SavedRank(State state) : SavedRank(Contents::of(std::move(state))) {}

SavedRank::SavedRank(Contents contents)
    : contents_(std::move(contents)),
      executor_(contents_.parsed()),
      communicates_(std::ranges::any_of(executor_.graph().nodes, &Node::isCollective)),
      takesOtherSizes_(!contents_.sized.empty()) {
  readPlaces();
}

Shape SavedRank::ofAllRanks(int64_t number) const {
  if (contents_.mesh == nullptr) return {number};
  const traffic::Cause cause("shardwright::save_rank");
  Shape numbers;
  for (const Shape& own : fromAllRanks(Shape{number}, *contents_.mesh)) numbers.push_back(own[0]);
  return numbers;
}

// At every run, since a rank may hold several modules, or load a newer one at any time.
bool SavedRank::areAsRecorded(const Tensors& pieces) const {
  const Graph& graph = executor_.graph();
  std::string fault;
  bool differs = false;
  if (pieces.size() != graph.inputs.size())
    fault = text("this module takes ", graph.inputs.size(), " tensors, but got ", pieces.size(),
                 ". Pass those that it was saved with.");
  for (size_t k = 0; k < pieces.size() && fault.empty(); ++k) {
    const Type& type = graph.types[graph.inputs[k]];
    if (type.matches(kUnusedArgument)) continue;
    differs |= pieces[k].sizes() != at::IntArrayRef(type.sizes);
    if (pieces[k].scalar_type() != type.dtype || pieces[k].dim() != type.dims() ||
        (differs && !takesOtherSizes_))
      fault = text("argument ", k, " of this module must be ", takesOtherSizes_ ? "like " : "",
                   c10::getDtypeNames(type.dtype).first, shapeText(type.sizes), " on this rank, but is ",
                   describe(pieces[k]), ". Pass that, or save the module again for this shape.");
  }
  const Shape own{saveId(), fault.empty() ? 0 : 1, differs ? 1 : 0};
  const traffic::Cause cause("shardwright::save_rank");
  const std::vector<Shape> all = communicates_ && contents_.mesh != nullptr
                                     ? fromAllRanks(own, *contents_.mesh)
                                     : std::vector<Shape>{own};
  if (!fault.empty()) refuse(fault);
  for (const Shape& other : all) {
    if (other[0] != saveId())
      refuse(
          "the ranks' modules come from different calls of sw.save_rank, and would compute a mixture of "
          "them. Give every rank its file of one save.");
    if (other[1] != 0) refuse("another rank's arguments do not fit its module. See that rank's error.");
    differs |= other[2] != 0;
  }
  return !differs;
}

Tensors SavedRank::runAtOtherSize(Tensors pieces) const {
  std::string shapes;
  for (size_t k = 0; k < pieces.size(); ++k) {
    pieces[k] = pieces[k].contiguous();
    if (!placements_.at(k).empty()) {
      const Piece joined = join(pieces[k], *contents_.mesh, placements_[k], {text("argument ", k)});
      pieces[k] = fromLocal(joined.data, joined.layout);
    }
    shapes += (k == 0 ? "" : ", ") + shapeText(pieces[k].sizes().vec());
  }
  if (communicates_ && !ranksAgree(std::hash<std::string>()(shapes), *contents_.mesh))
    refuse("the ranks' arguments differ in shape; here they are ", shapes, ". Give all ranks the same.");
  const auto graph =
      std::ranges::find_if(contents_.sized, [&](const SizedGraph& own) { return own.takes(pieces); });
  if (graph == contents_.sized.end())
    refuse(
        "the model's code does not take arguments of shapes ", shapes,
        ", or goes another way for them than for the example. Save the module again with such an example.");
  Tensors results = graph->run(pieces, stored_);
  for (Tensor& result : results) result = full(result);
  return results;
}

Tensors SavedRank::run(const Tensors& arguments) const {
  const at::NoGradGuard noGrad;
  Tensors pieces;
  for (const Tensor& argument : arguments)
    pieces.push_back(isSharded(argument) ? pieceOf(argument) : argument);
  if (!areAsRecorded(pieces)) return runAtOtherSize(std::move(pieces));
  const Graph& graph = executor_.graph();
  for (size_t k = 0; k < pieces.size(); ++k)
    if (const Type& type = graph.types[graph.inputs[k]]; !type.matches(kUnusedArgument))
      pieces[k] = inOrder(pieces[k], type.strides);
  return executor_.forward(std::move(pieces));
}

}  // namespace shardwright::passes
