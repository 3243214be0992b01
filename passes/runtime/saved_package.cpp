// The operators through which a package of Inductor's runs a saved rank.
#include <torch/library.h>

#include <deque>
#include <set>

#include "passes/runtime/saved_format.h"
#include "plugin/layout/error.h"

namespace shardwright::passes {
namespace {

constexpr size_t kKeptPackages = 16;

// PyTorch does not verify those of a package either. A load is known by where its largest tensor lies.
void requireIntactOnce(at::TensorList constants, const std::string& checksum) {
  static std::mutex mutex;
  static auto* const intact = new std::set<std::pair<std::string, const void*>>;
  const std::pair load(checksum, std::ranges::max(constants, {}, &Tensor::nbytes).const_data_ptr());
  const std::lock_guard lock(mutex);
  if (!intact->contains(load) && checksum != checksumOf({0, "", {}, "", constants.vec()}))
    refuse("this package is damaged: the checksum of its tensors does not match. Copy or save it again.");
  intact->insert(load);
}

// A graph that only declares these values of another, as its inputs.
std::string declarationsOf(const std::vector<int>& values, const Graph& graph) {
  Graph declarations;
  for (const int value : values) declarations.inputs.push_back(declarations.add(graph.types[value]));
  return graphText(declarations);
}

}  // namespace

void SavedRank::Contents::recallPartsForOtherSizes(const std::string& parts, const std::string& checksum) {
  static std::mutex mutex;
  static auto* const kept = new std::deque<std::tuple<std::string, std::string, std::vector<SizedGraph>>>;
  const std::lock_guard lock(mutex);
  for (const auto& entry : *kept)
    if (std::get<0>(entry) == checksum) {
      std::tie(std::ignore, places, sized) = entry;
      return;
    }
  if (crcText(parts) != checksum)
    refuse("this package is damaged: the checksum of its graphs does not match. Copy or save it again.");
  readPartsForOtherSizes(parts);
  if (kept->size() == kKeptPackages) kept->pop_back();
  kept->emplace_front(checksum, places, sized);
}

Tensors SavedRank::runTraceably(const Tensors& arguments) const {
  const Graph& graph = executor_.graph();
  const Mesh* mesh = contents_.mesh;
  const Coordinates here = mesh != nullptr ? mesh->here() : Coordinates();
  const std::string name = mesh != nullptr ? mesh->name : "";
  Stack call{arguments,
             name,
             Shape(here.begin(), here.end()),
             saveId(),
             text(communicates_, "\n", takesOtherSizes_, "\n", declarationsOf(graph.inputs, graph)),
             contents_.constants,
             checksumOf({0, "", {}, "", contents_.constants})};
  findOperator("shardwright::admit").callBoxed(call);
  Tensors copies = call[0].toTensorVector();
  copies.resize(graph.inputs.size());
  Tensors results = executor_.forward(std::move(copies));
  if (takesOtherSizes_) {
    const std::string parts = contents_.partsForOtherSizes();
    call = {arguments,           name,          communicates_, declarationsOf(graph.outputs, graph), parts,
            contents_.constants, crcText(parts)};
    findOperator("shardwright::run_sized").callBoxed(call);
  }
  return results;
}

Tensors SavedRank::admit(at::TensorList arguments, const std::string& mesh, at::IntArrayRef coordinates,
                         int64_t saveId, const std::string& signature, at::TensorList constants,
                         const std::string& checksum) {
  const bool isTraced = std::ranges::any_of(arguments, &Tensor::is_meta);
  if (!isTraced && !constants.empty()) requireIntactOnce(constants, checksum);
  std::string graph = signature;
  const bool communicates = takeUpTo('\n', graph) == "1", takesOtherSizes = takeUpTo('\n', graph) == "1";
  SavedRank door(
      Contents{mesh.empty() || isTraced ? nullptr : &meshToRunOn(mesh, coordinates.vec()), saveId, graph});
  door.communicates_ = communicates;
  door.takesOtherSizes_ = takesOtherSizes;
  const bool fills = !isTraced && door.areAsRecorded(arguments.vec());
  Tensors copies;
  for (const int value : door.executor_.graph().inputs) {
    const Type& type = door.executor_.graph().types[value];
    const Tensor& given = arguments[copies.size()];
    const Tensor copy = given.new_empty_strided(type.sizes, type.strides, given.options().dtype(type.dtype));
    copies.push_back(fills && !type.matches(kUnusedArgument) ? copy.copy_(given) : copy);
  }
  if (takesOtherSizes) copies.push_back(at::full({}, fills, arguments[0].options().dtype(at::kBool)));
  return copies;
}

Tensors SavedRank::runSized(at::TensorList arguments, const std::string& mesh, bool communicates,
                            const std::string& results, const std::string& parts, at::TensorList constants,
                            const std::string& checksum) {
  Tensors tensors;
  if (std::ranges::any_of(arguments, &Tensor::is_meta)) {
    const Graph graph = parseGraph(results);
    for (const int value : graph.inputs)
      tensors.push_back(
          at::empty(graph.types[value].sizes, arguments[0].options().dtype(graph.types[value].dtype)));
    return tensors;
  }
  const at::NoGradGuard noGrad;
  Contents contents{mesh.empty() ? nullptr : &Mesh::named(mesh), 0, results, constants.vec()};
  contents.recallPartsForOtherSizes(parts, checksum);
  SavedRank rank(std::move(contents));
  rank.communicates_ = communicates;
  tensors = rank.runAtOtherSize(arguments.vec());
  // A view of a constant would dangle once the package is unloaded.
  for (Tensor& result : tensors)
    if (std::ranges::any_of(constants, [&](const Tensor& own) { return own.is_alias_of(result); }))
      result = result.clone();
  return tensors;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(
      "run_sized(Tensor[] arguments, str mesh, bool communicates, str results, str parts, "
      "Tensor[] constants, str checksum) -> Tensor[]");
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta})
    m.impl("run_sized", key, &SavedRank::runSized);
}

}  // namespace shardwright::passes
