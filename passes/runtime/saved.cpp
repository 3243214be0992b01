#include "passes/runtime/saved.h"

#include <ATen/Parallel.h>
#include <c10/util/ConstexprCrc.h>

#include <random>

#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"

namespace shardwright::passes {
namespace {

// The type of an argument that the graph does not use, which anything fits.
const Type kUnusedArgument = Type::dense(at::kBool, {0});

constexpr int64_t kChecksumBlockBytes = int64_t{1} << 22;

std::string crcText(std::string_view bytes) { return std::to_string(c10::util::crc64(bytes).checksum()); }

// PyTorch does not verify the checksums of the archive itself.
std::string checksumOf(const SavedRank::State& state) {
  const auto& [version, mesh, coordinates, source, constants] = state;
  std::string all = text(version, "\n", mesh, "\n", shapeText(coordinates), "\n", source);
  for (const Tensor& constant : constants) {
    all += text("\n", c10::getDtypeNames(constant.scalar_type()).first, shapeText(constant.sizes().vec()),
                shapeText(constant.strides().vec()));
    if (constant.is_meta()) continue;
    const Tensor values = flat(constant).cpu();
    const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    std::vector<std::string> sums(at::divup(std::ssize(bytes), kChecksumBlockBytes));
    at::parallel_for(0, std::ssize(sums), 1, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k)
        sums[k] = crcText(bytes.substr(k * kChecksumBlockBytes, kChecksumBlockBytes));
    });
    for (const std::string& sum : sums) all += " " + sum;
  }
  return crcText(all);
}

std::string takeFirstLine(std::string& lines) {
  std::string line = lines.substr(0, lines.find('\n'));
  lines.erase(0, line.size() + 1);
  return line;
}

const Mesh& meshToRunOn(const std::string& name, const Shape& coordinates) {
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
  return *mesh;
}

}  // namespace

SavedRank::Contents SavedRank::Contents::of(const CompiledFunction& step, const Tensors& inputs,
                                            const Shape& arguments, const Shape& results) {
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
  const bool alone = mesh.rank() == 1 && mesh.axes[0].size == 1 && mesh.axes[0].group.empty();
  std::random_device entropy;
  const int64_t proposal = std::uniform_int_distribution<int64_t>(1)(entropy);
  const traffic::Cause cause("shardwright::save_rank");
  return {alone ? nullptr : &mesh, fromAllRanks(Shape{proposal}, mesh)[0][0], graphText(graph), constants};
}

SavedRank::Contents SavedRank::Contents::of(State state) {
  auto& [version, name, coordinates, source, constants] = state;
  if (version < 1 || version > kVersion)
    refuse("this module was saved in format ", version, ", but this library reads formats 1 to ", kVersion,
           ". Save it again with this version of shardwright.");
  int64_t saveId = 0;
  if (version > 1) {
    if (const std::string stored = takeFirstLine(source); stored != checksumOf(state))
      refuse("this module's file is damaged: its checksum does not match. Copy it again, or save it again.");
    saveId = std::stoll(takeFirstLine(source));
  }
  return {name.empty() ? nullptr : &meshToRunOn(name, coordinates), saveId, std::move(source),
          std::move(constants)};
}

Graph SavedRank::Contents::parsed() const {
  Graph result = parseGraph(graph);
  if (result.constants.size() != constants.size())
    refuse("this module has lost some of its tensors. Save it again.");
  for (size_t k = 0; k < constants.size(); ++k) result.constants[k].second = constants[k];
  return result;
}

SavedRank::SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs,
                     const Shape& arguments, const Shape& results)
    : SavedRank(Contents::of(*step, inputs, arguments, results)) {}

SavedRank::SavedRank(State state) : SavedRank(Contents::of(std::move(state))) {}

SavedRank::SavedRank(Contents contents)
    : contents_(std::move(contents)),
      executor_(contents_.parsed()),
      communicates_(std::ranges::any_of(executor_.graph().nodes, &Node::isCollective)) {}

// The checksum is taken now, since runs may have written to buffers among the constants.
SavedRank::State SavedRank::state() const {
  const Mesh* mesh = contents_.mesh;
  const Coordinates here = mesh != nullptr ? mesh->here() : Coordinates();
  State state{kVersion, mesh != nullptr ? mesh->name : "", Shape(here.begin(), here.end()),
              text(contents_.saveId, "\n", contents_.graph), contents_.constants};
  std::get<3>(state).insert(0, checksumOf(state) + "\n");
  return state;
}

Shape SavedRank::ofAllRanks(int64_t number) const {
  if (contents_.mesh == nullptr) return {number};
  const traffic::Cause cause("shardwright::save_rank");
  Shape numbers;
  for (const Shape& own : fromAllRanks(Shape{number}, *contents_.mesh)) numbers.push_back(own[0]);
  return numbers;
}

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
  // At every run, since a rank may hold several modules, or load a newer one at any time.
  if (const Shape ids = communicates_ ? ofAllRanks(saveId()) : Shape();
      std::ranges::count(ids, saveId()) != std::ssize(ids))
    refuse(
        "the ranks' modules come from different calls of sw.save_rank, and would compute a mixture of "
        "them. Give every rank its file of one save.");
  return executor_.forward(std::move(pieces));
}

}  // namespace shardwright::passes
