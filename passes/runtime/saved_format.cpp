// Writing and reading the state of a saved rank.
#include "passes/runtime/saved_format.h"

#include <ATen/Parallel.h>
#include <c10/util/ConstexprCrc.h>

#include <iomanip>
#include <random>

#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/training/samples.h"

namespace shardwright::passes {
namespace {

constexpr int64_t kChecksumBlockBytes = int64_t{1} << 22;

// The words under which pieces of other lengths join as this tensor's did.
std::string wordsForAnySize(const Tensor& tensor) {
  if (!isSharded(tensor)) return "";
  std::string words = placementsText(*layoutOf(tensor));
  for (size_t open = 0; (open = words.find('[')) != std::string::npos;)
    words.erase(open, words.find(']', open) - open + 1);
  return words;
}

}  // namespace

std::string crcText(std::string_view bytes) { return std::to_string(c10::util::crc64(bytes).checksum()); }

// PyTorch does not verify the checksums of the archive itself.
std::string checksumOf(const SavedRank::State& state) {
  const Aside aside;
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

std::string takeUpTo(char end, std::string& all) {
  std::string part = all.substr(0, all.find(end));
  all.erase(0, part.size() + 1);
  return part;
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

SavedRank::Contents SavedRank::Contents::of(const CompiledFunction& step, const Tensors& inputs,
                                            const Shape& arguments, const Shape& results,
                                            const std::vector<std::string>& sized, const Tensors& given,
                                            const Tensors& stored) {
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
  std::map<const c10::TensorImpl*, size_t> positions;
  for (int64_t k = 0; k < std::ssize(pieces); ++k) {
    if (std::ranges::count(arguments, k) > 0) continue;
    positions[inputs.at(k).unsafeGetTensorImpl()] = graph.constants.size();
    graph.constants.emplace_back(recorded.inputs[k], pieces[k]);
  }
  Tensors constants;
  constants.reserve(graph.constants.size());
  for (const auto& constant : graph.constants) constants.push_back(constant.second.detach().clone());

  std::ostringstream places;
  for (const Tensor& argument : given)
    places << "argument " << std::quoted(wordsForAnySize(argument)) << "\n";
  for (const Tensor& tensor : stored) {
    const auto [entry, isNew] = positions.try_emplace(tensor.unsafeGetTensorImpl(), constants.size());
    if (isNew) constants.push_back((isSharded(tensor) ? pieceOf(tensor) : tensor).detach().clone());
    places << "stored " << std::quoted(isSharded(tensor) ? placementsText(*layoutOf(tensor)) : "") << " "
           << entry->second;
    for (int64_t d = 0; d < tensor.dim(); ++d) places << " " << tensor.size(d) << " " << tensor.stride(d);
    places << "\n";
  }

  const Mesh& mesh = step.communicatesOn();
  const bool alone = mesh.rank() == 1 && mesh.axes[0].size == 1 && mesh.axes[0].group.empty();
  std::random_device entropy;
  const int64_t proposal = std::uniform_int_distribution<int64_t>(1)(entropy);
  const traffic::Cause cause("shardwright::save_rank");
  return {alone ? nullptr : &mesh,
          fromAllRanks(Shape{proposal}, mesh)[0][0],
          graphText(graph),
          constants,
          places.str(),
          std::vector<SizedGraph>(sized.begin(), sized.end())};
}

SavedRank::Contents SavedRank::Contents::of(State state) {
  auto& [version, name, coordinates, source, constants] = state;
  if (version < 1 || version > kVersion)
    refuse("this module was saved in format ", version, ", but this library reads formats 1 to ", kVersion,
           ". Save it again with this version of shardwright.");
  int64_t saveId = 0;
  if (version > 1) {
    if (const std::string stored = takeUpTo('\n', source); stored != checksumOf(state))
      refuse("this module's file is damaged: its checksum does not match. Copy it again, or save it again.");
    saveId = std::stoll(takeUpTo('\n', source));
  }
  Contents contents{name.empty() ? nullptr : &meshToRunOn(name, coordinates), saveId, takeUpTo('\f', source),
                    std::move(constants)};
  contents.readPartsForOtherSizes(std::move(source));
  return contents;
}

std::string SavedRank::Contents::partsForOtherSizes() const {
  std::string parts = places;
  for (const SizedGraph& own : sized) parts += "\f" + own.text();
  return parts;
}

void SavedRank::Contents::readPartsForOtherSizes(std::string parts) {
  places = takeUpTo('\f', parts);
  while (!parts.empty()) sized.emplace_back(takeUpTo('\f', parts));
}

Graph SavedRank::Contents::parsed() const {
  Graph result = parseGraph(graph);
  if (result.constants.size() > constants.size())
    refuse("this module has lost some of its tensors. Save it again.");
  for (size_t k = 0; k < result.constants.size(); ++k) result.constants[k].second = constants[k];
  return result;
}

void SavedRank::readPlaces() {
  const at::NoGradGuard noGrad;
  std::istringstream lines(contents_.places);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string kind, placements;
    size_t position = 0;
    words >> kind >> std::quoted(placements) >> position;
    communicates_ |= !placements.empty();
    if (kind == "argument") {
      placements_.push_back(placements);
      continue;
    }
    Shape sizes, strides;
    for (int64_t size = 0, stride = 0; words >> size >> stride; strides.push_back(stride))
      sizes.push_back(size);
    Tensor& tensor = stored_.emplace_back(contents_.constants.at(position));
    if (placements.empty()) continue;
    tensor = wrap(tensor, parseLayout(placements, *contents_.mesh, sizes), strides);
    valueOf(tensor).record().pinned = true;
    valueOf(tensor).record().weight = Weight::Parameter;
  }
}

// The checksum is taken now, since runs may have written to buffers among the constants.
SavedRank::State SavedRank::state() const {
  const Mesh* mesh = contents_.mesh;
  const Coordinates here = mesh != nullptr ? mesh->here() : Coordinates();
  State state{kVersion, mesh != nullptr ? mesh->name : "", Shape(here.begin(), here.end()),
              text(contents_.saveId, "\n", contents_.graph), contents_.constants};
  if (takesOtherSizes_) std::get<3>(state) += "\f" + contents_.partsForOtherSizes();
  std::get<3>(state).insert(0, checksumOf(state) + "\n");
  return state;
}

}  // namespace shardwright::passes
