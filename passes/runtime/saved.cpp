#include "passes/runtime/saved.h"

#include <ATen/Parallel.h>
#include <c10/util/ConstexprCrc.h>
#include <torch/library.h>

#include <iomanip>
#include <random>
#include <set>

#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/from_pieces.h"
#include "plugin/training/samples.h"

namespace shardwright::passes {
namespace {

// The type of an argument that the graph does not use, which anything fits.
const Type kUnusedArgument = Type::dense(at::kBool, {0});

constexpr int64_t kChecksumBlockBytes = int64_t{1} << 22;
constexpr size_t kKeptPackages = 16;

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

std::string takeUpTo(char end, std::string& all) {
  std::string part = all.substr(0, all.find(end));
  all.erase(0, part.size() + 1);
  return part;
}

// The words under which pieces of other lengths join as this tensor's did.
std::string wordsForAnySize(const Tensor& tensor) {
  if (!isSharded(tensor)) return "";
  std::string words = placementsText(*layoutOf(tensor));
  for (size_t open = 0; (open = words.find('[')) != std::string::npos;)
    words.erase(open, words.find(']', open) - open + 1);
  return words;
}

// A graph that only declares these values of another, as its inputs.
std::string declarationsOf(const std::vector<int>& values, const Graph& graph) {
  Graph declarations;
  for (const int value : values) declarations.inputs.push_back(declarations.add(graph.types[value]));
  return graphText(declarations);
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

Graph SavedRank::Contents::parsed() const {
  Graph result = parseGraph(graph);
  if (result.constants.size() > constants.size())
    refuse("this module has lost some of its tensors. Save it again.");
  for (size_t k = 0; k < result.constants.size(); ++k) result.constants[k].second = constants[k];
  return result;
}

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
