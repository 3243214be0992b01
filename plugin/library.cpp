// torch.ops.shardwright.*: what Python, TorchScript and C++ call. A mesh is passed by its name.
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/agree.h"
#include "plugin/comm/backends/crowding.h"
#include "plugin/comm/check.h"
#include "plugin/comm/group.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/dispatch/call_subject.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/operators.h"
#include "plugin/tensor/from_pieces.h"
#include "plugin/tensor/local_map.h"
#include "plugin/training/bundle.h"
#include "plugin/training/gathered_parameters.h"
#include "plugin/training/graph_replays.h"
#include "plugin/training/model_calls.h"
#include "plugin/training/parameter_history.h"
#include "plugin/training/samples.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

using Strings = std::vector<std::string>;

std::string defineMesh(const Strings& names, const Shape& sizes, const Shape& coordinates,
                       const Strings& groups, const Shape& ranks, const std::string& device) {
  if (sizes.size() != names.size() || coordinates.size() != names.size() || groups.size() != names.size())
    refuse(
        "define_mesh needs one name, size, coordinate and group for each axis. Make the lists equally long.");
  std::vector<Axis> axes;
  axes.reserve(names.size());
  for (size_t a = 0; a < names.size(); ++a)
    axes.push_back({names[a], static_cast<int>(sizes[a]), static_cast<int>(coordinates[a]), groups[a], device,
                    Group::backendOf(groups[a], device)});
  check::readEnvironment();
  const Mesh& mesh = Mesh::define(std::move(axes), ranks);
  // A rank must be able to say where it is before its first collective, which it may never come to.
  for (const Axis& axis : mesh.axes)
    if (isAlive(axis.group)) watch::placeOn(axis);
  return mesh.name;
}

const Mesh& meshOfTensor(const Tensor& tensor) {
  if (!isSharded(tensor))
    refuse("this ", describe(tensor),
           " is a plain tensor and has no mesh. Make it with sw.shard or sw.from_local.");
  return valueOf(tensor).lastLayout()->mesh();
}

// For moving a sharded tensor or laying a plain one out, or without a layout for reading one.
Subject subjectOf(const Tensor& tensor, const Layout* layout = nullptr) {
  if (isSharded(tensor)) {
    const Provenance& own = valueOf(tensor).record().provenance.use();
    const uint64_t particulars = layout == nullptr ? own.particulars(meshOfTensor(tensor)) : 0;
    return {own.source + own.maker + particulars,
            static_cast<int64_t>(mixed(valueOf(tensor).offset(), tensor.numel())), own};
  }
  if (layout == nullptr || layout->isWhole()) return {0, 0};
  const uint64_t form = std::hash<std::string>()(shapeText(*layout) + placementsText(*layout));
  return {0, 0, Provenance::ofInput(layout->mesh(), form)};
}

Tensor shardOn(const Tensor& tensor, const std::string& mesh, const std::string& placements) {
  const traffic::Cause cause("shardwright::shard");
  const LayoutPtr layout = parseLayout(placements, Mesh::named(mesh), tensor.sizes().vec());
  const Subject subject = subjectOf(tensor, layout.get());
  Tensor result = shard(tensor, layout);
  if (!isSharded(tensor)) noteUncomparedReplicas(result);
  return result;
}

// Dynamo learns a result's shape from stand-ins, which have no layout.
bool isStandIn(const Tensor& tensor) {
  return !isSharded(tensor) && tensor.has_storage() && tensor.storage().device().is_meta() &&
         !tensor.is_meta();
}

Tensor reshard(const Tensor& tensor, const std::string& placements) {
  if (isStandIn(tensor)) return tensor.clone();
  const traffic::Cause cause("shardwright::reshard");
  return shardOn(tensor, meshOfTensor(tensor).name, placements);
}

Tensor fromLocalOn(const Tensor& piece, const std::string& meshName, const std::string& placements,
                   const std::optional<Shape>& shape, const std::optional<at::Scalar>& pad,
                   const std::string& name) {
  const traffic::Cause cause("shardwright::from_local");
  const Mesh& mesh = Mesh::named(meshName);
  const Piece joined = shape ? Piece{piece, parseLayout(placements, mesh, *shape)}
                             : join(piece, mesh, placements, {name, pad});
  const Subject subject = subjectOf(piece, joined.layout.get());
  return exposed(fromLocal(joined.data, joined.layout));
}

Tensor onDeviceOf(const Tensor& tensor, const Mesh& mesh) {
  const at::Device device(mesh.axes[0].device);
  if (device.is_cpu() || isSharded(tensor) || tensor.is_meta()) return tensor;
  const at::Device own = streams::current(device)->device();
  return tensor.device() == own ? tensor : streams::upload(tensor, own);
}

// Replicas are compared before they leave the host, where that costs no wait.
Tensor joinInput(const Tensor& piece, const std::string& meshName, const std::string& placements,
                 const std::optional<at::Scalar>& pad, const std::string& name, bool first, bool front) {
  const traffic::Cause cause("shardwright::from_local");
  const Mesh& mesh = Mesh::named(meshName);
  const Piece joined =
      join(piece, mesh, placements, {.name = name, .pad = pad, .first = first, .padsFront = front});
  const Subject subject(0, 0, {std::hash<std::string>()(name) % Provenance::kOfModel});
  return fromLocal(onDeviceOf(joined.data, mesh), joined.layout);
}

// Per dim, the begin and end of each range in turn.
std::vector<Shape> localRanges(const Shape& shape, const std::string& mesh, const std::string& placements) {
  const LayoutPtr layout = parseLayout(placements, Mesh::named(mesh), shape);
  std::vector<Shape> dims;
  for (const IndexSet& set : layout->box(layout->mesh().here())) {
    Shape& edges = dims.emplace_back();
    for (const Range& range : set.ranges()) edges.insert(edges.end(), {range.begin, range.end});
  }
  return dims;
}

Tensor makeParameter(const Tensor& tensor, const std::string& meshName, const std::string& placements,
                     std::optional<at::ScalarType> reduceType, std::optional<at::ScalarType> gatherType) {
  const traffic::Cause cause("shardwright::parallelize");
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const at::NoGradGuard noGrad;
  const Mesh& mesh = Mesh::named(meshName);
  const LayoutPtr layout = parseLayout(placements, mesh, tensor.sizes().vec());
  surveyHosts(mesh);
  const Tensor values = isSharded(tensor) ? tensor : fromFirstRank(tensor, mesh);
  Tensor result = shard(values, layout);
  Record& record = valueOf(result).record();
  record.weight = Weight::Parameter;
  record.provenance = Provenance::ofParameter(mesh);
  record.provenance.contents = isPlain(values) ? checksum(thinned(values)) : 0;
  record.gradientSumType = reduceType;
  record.gatherType = gatherType;
  return result;
}

std::vector<std::unique_ptr<SharedRandom>>& randomScopes() {
  thread_local std::vector<std::unique_ptr<SharedRandom>> scopes;
  return scopes;
}

void leaveSharedRandom() {
  if (randomScopes().empty())
    refuse("leave_shared_random has no scope to end. Call enter_shared_random first.");
  randomScopes().pop_back();
}

std::tuple<Strings, Strings, Shape, Strings, Strings> trafficSince(int64_t position) {
  std::tuple<Strings, Strings, Shape, Strings, Strings> columns;
  auto& [kinds, axes, bytes, ops, modules] = columns;
  for (const traffic::Event& event : traffic::since(position)) {
    kinds.push_back(event.kind);
    axes.push_back(event.axis);
    bytes.push_back(event.bytes);
    ops.push_back(event.op);
    modules.push_back(event.module);
  }
  return columns;
}

}  // namespace

TORCH_LIBRARY(shardwright, m) {
  m.def(
      conservative("define_mesh(str[] names, int[] sizes, int[] coordinates, str[] groups, int[] ranks, str "
                   "device) -> str"),
      defineMesh);
  m.def(conservative("shard(Tensor tensor, str mesh, str placements) -> Tensor"), shardOn);
  m.def(conservative("reshard(Tensor tensor, str placements) -> Tensor"), reshard);
  m.def(conservative(
            "from_local(Tensor piece, str mesh, str placements, int[]? shape=None, Scalar? pad=None, str "
            "name='the tensor') -> Tensor"),
        fromLocalOn);
  m.def(conservative("join_input(Tensor piece, str mesh, str placements, Scalar? pad, str name, bool first, "
                     "bool front=False) -> Tensor"),
        joinInput);
  m.def(conservative("move_input(Tensor tensor, str mesh) -> Tensor"),
        [](const Tensor& tensor, const std::string& mesh) { return onDeviceOf(tensor, Mesh::named(mesh)); });
  m.def(conservative("local(Tensor tensor) -> Tensor"), [](const Tensor& tensor) {
    watchRawEdits(tensor);
    return comparingGradient(local(exposed(tensor)), tensor, false);
  });
  m.def(conservative("full(Tensor tensor) -> Tensor"), [](const Tensor& tensor) {
    const traffic::Cause cause("shardwright::full");
    if (isStandIn(tensor)) return tensor.clone();
    const Subject subject = subjectOf(tensor);
    if (isSharded(tensor)) compareBeforeReading(tensor);
    return comparingGradient(full(tensor), tensor, true);
  });
  m.def(conservative("all_to_all(Tensor rows, str mesh, str axis, int[] counts) -> (Tensor, int[])"),
        [](const Tensor& rows, const std::string& name, const std::string& axis, const Shape& counts) {
          const traffic::Cause cause("shardwright::all_to_all");
          const Mesh& mesh = Mesh::named(name);
          return std::tuple<Tensor, Shape>(allToAll(rows, mesh.axes[mesh.axisNamed(axis)], counts));
        });

  m.def(conservative("is_sharded(Tensor tensor) -> bool"),
        [](const Tensor& tensor) { return isSharded(tensor); });
  m.def(conservative("mesh_of(Tensor tensor) -> str"),
        [](const Tensor& tensor) { return meshOfTensor(tensor).name; });
  m.def(conservative("placements(Tensor tensor) -> str"), [](const Tensor& tensor) {
    meshOfTensor(tensor);
    return placementsText(*valueOf(tensor).layout());
  });
  m.def(conservative("describe(Tensor tensor) -> str"),
        [](const Tensor& tensor) { return describe(tensor); });
  m.def(conservative("is_readable(Tensor tensor) -> bool"),
        [](const Tensor& tensor) { return !isSharded(tensor) || valueOf(tensor).isReadable(); });
  m.def(conservative("local_ranges(int[] shape, str mesh, str placements) -> int[][]"), localRanges);

  m.def(conservative("enter_local(Tensor[] tensors, str mesh, str[] placements) -> (Tensor[], int[])"),
        [](at::TensorList tensors, const std::string& mesh, const Strings& placements) {
          const traffic::Cause cause("shardwright::local_map");
          const MappedInputs mapped = enterLocal(tensors, Mesh::named(mesh), placements);
          return std::tuple(mapped.pieces, mapped.dividedAxes);
        });
  m.def(conservative("leave_local(Tensor piece, str mesh, str placements, int[] divided_axes) -> Tensor"),
        [](const Tensor& piece, const std::string& mesh, const std::string& placements,
           at::IntArrayRef dividedAxes) {
          const traffic::Cause cause("shardwright::local_map");
          return leaveLocal(piece, Mesh::named(mesh), placements, dividedAxes);
        });

  m.def(conservative("make_parameter(Tensor tensor, str mesh, str placements, ScalarType? reduce_dtype=None, "
                     "ScalarType? gather_dtype=None) -> Tensor"),
        makeParameter);
  m.def(conservative("keep_gathered(Tensor parameter, bool keep=True) -> ()"), keepGathered);
  m.def(conservative("bundle_parameters(Tensor[] parameters, int[] blocks) -> ()"), bundleParameters);
  m.def(conservative("begin_call() -> ()"), replays::beginCall);
  m.def(conservative("end_call() -> ()"), [] {
    replays::endCall();
    Bundle::endCall();
  });
  m.def(conservative("equalize_gradients(Tensor[] parameters, bool on) -> ()"),
        [](at::TensorList parameters, bool on) {
          for (const Tensor& parameter : parameters)
            if (isSharded(parameter)) stateOf(valueOf(parameter)).equalizes = on;
        });
  m.def(conservative("fingerprint(Tensor tensor) -> str"),
        [](const Tensor& tensor) { return fingerprint(tensor); });
  m.def(conservative("texts_of_all_ranks(str text, str mesh) -> str[]"),
        [](const std::string& own, const std::string& mesh) {
          const traffic::Cause cause("shardwright::compare");
          const traffic::Diversion unlogged;
          return textsOfAllRanks(own, Mesh::named(mesh));
        });
  m.def(conservative("first_difference(str[] texts, str mesh) -> int"),
        [](const Strings& texts, const std::string& mesh) {
          const traffic::Cause cause("shardwright::compare");
          const traffic::Diversion unlogged;
          return firstDifference(texts, Mesh::named(mesh));
        });
  m.def(conservative("enter_shared_random(str mesh, bool compare) -> ()"),
        [](const std::string& mesh, bool compare) {
          const traffic::Cause cause("shardwright::call");
          randomScopes().push_back(std::make_unique<SharedRandom>(Mesh::named(mesh), std::nullopt, compare));
        });
  m.def(conservative("leave_shared_random() -> ()"), leaveSharedRandom);

  m.def(conservative("start_traffic() -> int"), traffic::start);
  m.def(conservative("stop_traffic() -> ()"), traffic::stop);
  m.def(conservative("traffic_since(int position) -> (str[], str[], int[], str[], str[])"), trafficSince);
  m.def(conservative("enter_module(str name) -> ()"), traffic::enterModule);
}

}  // namespace shardwright
