#include "plugin/comm/collectives.h"
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include "plugin/comm/sums.h"

#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/group.h"
#include "plugin/comm/in_flight.h"
#include "plugin/comm/parcels.h"
#include "plugin/comm/recording.h"
#include "plugin/layout/error.h"
#include "plugin/operators.h"

namespace shardwright {
namespace {

using Name = const std::string&;

// A split as the operators take it: run k goes to rank k % ranks, and the list repeats until the dim ends. It
// is empty for the cut that torch.chunk makes.
Shape runsOf(const Split& parts, int ranks) {
  Shape runs;
  if (parts == Split::chunk(parts.size(), ranks)) return runs;
  for (const Run& run : parts.pattern()) {
    while (std::ssize(runs) % ranks != run.owner) runs.push_back(0);
    runs.push_back(run.length);
  }
  return runs;
}

// That list has an entry for every rank at each turn, and a flipped split turns once for each rank.
bool hasFewTurns(const Split& parts, int ranks) {
  const std::vector<Run>& runs = parts.pattern();
  size_t turns = 0;
  for (size_t k = 1; k < runs.size(); ++k) turns += runs[k].owner < runs[k - 1].owner ? 1 : 0;
  return turns * ranks <= Split::kMaxRunsPerOwner * (runs.size() + ranks);
}

Split partsFrom(at::IntArrayRef runs, int64_t size, int ranks) {
  if (runs.empty() || size == 0) return Split::chunk(size, ranks);
  if (std::ranges::min(runs) < 0 || std::ranges::max(runs) == 0)
    refuse("runs=", runs, " cuts nothing. Give each rank's length in turn, none below 0.");
  std::vector<Run> pattern;
  pattern.reserve(runs.size());
  for (size_t k = 0; k < runs.size(); ++k) pattern.push_back({runs[k], static_cast<int>(k % ranks)});
  return {size, pattern};
}

// A tracer's tensors stand for data that will travel later. On a virtual mesh, meta tensors are the data.
bool wantsOnlyShape(const Tensor& tensor, const Axis& axis) {
  return tensor.is_meta() && (!isVirtual(axis) || tensor.key_set().has(c10::DispatchKey::Python));
}

bool isFree(const Tensor& tensor, const Axis& axis) { return axis.size == 1 || tensor.numel() == 0; }

bool canSum(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong || dtype == at::kInt ||
         dtype == at::kHalf || dtype == at::kBFloat16;
}

Tensor forTravel(const Tensor& tensor, SumType sumType) {
  return sumType && tensor.is_floating_point() ? tensor.to(*sumType) : tensor;
}

Tensor sumByExchange(const Tensor& piece, const Axis& axis, const Hop& hop, SumType sumType) {
  const at::ScalarType dtype = piece.scalar_type();
  const bool widens = !sumType && at::isReducedFloatingType(dtype);
  const Tensor sum = at::zeros(sizesOf(hop.need[axis.coordinate]),
                               piece.options().dtype(widens ? at::toOpMathType(dtype) : dtype));
  exchange(Mesh{"", {axis}}, hop, piece, sum, true, "reduce_scatter");
  return castOnArrival(sum, dtype);
}

// The flat sum, in the dtype in which it has travelled.
Tensor sumWhole(const Tensor& tensor, const Axis& axis, SumType sumType, Memory memory) {
  const Tensor mine = flat(forTravel(tensor, sumType));
  const at::ScalarType dtype = mine.scalar_type();
  if (canSum(dtype) && (sumType || !at::isReducedFloatingType(dtype) || Group(axis).reduces()))
    return Group(axis).allReduce(memory == Memory::Spare || !mine.is_alias_of(tensor) ? mine : mine.clone());

  if (axis.size == 2) {
    // Swapping takes one exchange for two and no more bytes, and a + b equals b + a.
    std::vector<int64_t> counts(2, mine.numel());
    counts[axis.coordinate] = 0;
    Tensor sum = Group(axis).allToAll(mine, counts, counts, "all_reduce");
    Deferral::then([sum, mine] { addTerm(sum, mine); });
    return sum;
  }
  const Hop hop = scatteringHop({mine.numel()}, 0, Split::chunk(mine.numel(), axis.size), axis.size);
  Tensor sum = at::empty_like(mine);
  const Tensor part = sumByExchange(mine, axis, hop, sumType);
  Deferral::catchUp();
  exchange(Mesh{"", {axis}}, hop.reversed(), part, sum, false, "all_gather");
  return sum;
}

// This rank's part of the sum, for a hop in which all ranks have the same box.
Tensor sumPart(const Tensor& tensor, const Axis& axis, const Hop& hop, SumType sumType) {
  const Tensor mine = forTravel(tensor, sumType);
  const Box &held = hop.have[axis.coordinate], &wanted = hop.need[axis.coordinate];
  const int64_t slot = slotFor(hop.need, axis);
  if (slot == 0 || !Group(axis).reduces() || !canSum(mine.scalar_type()))
    return castOnArrival(sumByExchange(mine, axis, hop, sumType), tensor.scalar_type());
  const Tensor parts = partsByRank(mine, held, hop.need);
  const Tensor sum = Group(axis).reduceScatter(
      parts.defined() ? flat(parts) : pack(mine, held, hop.need, Shape(axis.size, slot)));
  return castOnArrival(sum.narrow(0, 0, volume(wanted)).view(sizesOf(wanted)), tensor.scalar_type());
}

Tensor allReduce(const Tensor& tensor, Name mesh, Name name, SumType sumType) {
  const Axis& axis = axisOf(mesh, name);
  if (wantsOnlyShape(tensor, axis)) return tensor.new_empty(tensor.sizes());
  if (isFree(tensor, axis)) return tensor.clone(at::MemoryFormat::Contiguous);
  const Tensor sum = sumWhole(tensor, axis, sumType, Memory::Needed);
  return castOnArrival(sum.view(tensor.sizes()), tensor.scalar_type());
}

Tensor allReduceReusing(const Tensor& tensor, Name mesh, Name axis, SumType sumType, bool inPlace) {
  const Tensor sum = sumWhole(tensor, axisOf(mesh, axis), sumType, Memory::Spare).view(tensor.sizes());
  if (!inPlace) return castOnArrival(sum, tensor.scalar_type());
  if (!sum.is_alias_of(tensor)) Deferral::then([tensor, sum] { tensor.copy_(sum); });
  return tensor;
}

std::vector<Tensor> allReduceMany(at::TensorList tensors, Name mesh, Name name, SumType sumType) {
  const Axis& axis = axisOf(mesh, name);
  std::vector<Tensor> parts;
  for (const Tensor& tensor : tensors)
    parts.push_back(wantsOnlyShape(tensor, axis) ? tensor.new_empty(tensor.sizes()) : flat(tensor));
  if (parts.empty() || wantsOnlyShape(tensors[0], axis)) return parts;
  const Tensor sums = sumAcross(at::cat(parts), axis, sumType, Memory::Spare);
  int64_t done = 0;
  for (size_t k = 0; k < parts.size(); ++k) {
    parts[k] = sums.narrow(0, done, tensors[k].numel()).view(tensors[k].sizes());
    done += tensors[k].numel();
  }
  return parts;
}

Tensor reduceScatter(const Tensor& tensor, Name mesh, Name name, int64_t dim, at::IntArrayRef runs,
                     SumType sumType) {
  const Axis& axis = axisOf(mesh, name);
  dim = c10::maybe_wrap_dim(dim, tensor.dim(), false);
  const Hop hop =
      scatteringHop(tensor.sizes().vec(), dim, partsFrom(runs, tensor.size(dim), axis.size), axis.size);
  if (wantsOnlyShape(tensor, axis)) return tensor.new_empty(sizesOf(hop.need[axis.coordinate]));
  return sumPart(tensor, axis, hop, sumType);
}

Tensor gatherParts(const Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts) {
  Shape sizes = tensor.sizes().vec();
  sizes[dim] = parts.size();
  Tensor whole = emptyInOrder(sizes, tensor.strides(), tensor.options());
  if (!wantsOnlyShape(tensor, axis))
    exchange(Mesh{"", {axis}}, scatteringHop(sizes, dim, parts, axis.size).reversed(), tensor, whole, false,
             "all_gather");
  return whole;
}

Tensor allGather(const Tensor& tensor, Name mesh, Name name, int64_t dim, at::IntArrayRef runs,
                 int64_t size) {
  const Axis& axis = axisOf(mesh, name);
  dim = c10::maybe_wrap_dim(dim, tensor.dim(), false);
  const Split parts = partsFrom(runs, size < 0 ? tensor.size(dim) * axis.size : size, axis.size);
  if (parts.count(axis.coordinate) != tensor.size(dim))
    refuse("all_gather expects ", parts.count(axis.coordinate), " indices of dim ", dim,
           " from this rank, but got ", tensor.size(dim), ". Correct size= or runs=.");
  return gatherParts(tensor, axis, dim, parts);
}

// Each tensor is cut as torch.chunk would cut its dim, which has the given size in the whole.
std::vector<Parcel> parcelsFor(at::TensorList tensors, const Axis& axis, at::IntArrayRef dims,
                               at::IntArrayRef sizes, at::IntArrayRef dtypes) {
  if (tensors.empty() || dims.size() != tensors.size() || sizes.size() != tensors.size() ||
      dtypes.size() != tensors.size())
    refuse("a bundle needs a dim, a size and a dtype for each of its tensors. Make the lists equally long.");
  std::vector<Parcel> parcels;
  for (size_t k = 0; k < tensors.size(); ++k) {
    const int64_t dim = c10::maybe_wrap_dim(dims[k], tensors[k].dim(), false);
    Parcel& parcel = parcels.emplace_back(tensors[k].sizes().vec(), dim, Split::chunk(sizes[k], axis.size),
                                          static_cast<at::ScalarType>(dtypes[k]));
    parcel.sizes[dim] = sizes[k];
  }
  return parcels;
}

Tensor allGatherMany(at::TensorList tensors, Name mesh, Name name, at::IntArrayRef dims,
                     at::IntArrayRef sizes, at::IntArrayRef dtypes) {
  const Axis& axis = axisOf(mesh, name);
  const std::vector<Parcel> parcels = parcelsFor(tensors, axis, dims, sizes, dtypes);
  for (size_t k = 0; k < tensors.size(); ++k)
    if (tensors[k].sizes() != at::IntArrayRef(parcels[k].sizesAt(axis.coordinate)))
      refuse("all_gather_many got ", tensors[k].sizes(), ", which is not this rank's part. Correct sizes=.");
  if (wantsOnlyShape(tensors[0], axis))
    return tensors[0].new_empty({gatheredBytes(parcels, axis.size)}, at::kByte);
  return gatherParcels(tensors, parcels, axis, tensors[0].device());
}

std::vector<Tensor> openGathered(const Tensor& message, at::TensorList tensors, Name mesh, Name name,
                                 at::IntArrayRef dims, at::IntArrayRef sizes, at::IntArrayRef dtypes) {
  const Axis& axis = axisOf(mesh, name);
  const std::vector<Parcel> parcels = parcelsFor(tensors, axis, dims, sizes, dtypes);
  if (!wantsOnlyShape(message, axis))
    return openParcels(parcels.size() == 1 ? message.clone() : message, parcels, axis.size);
  std::vector<Tensor> wholes;
  wholes.reserve(parcels.size());
  for (const Parcel& parcel : parcels) wholes.push_back(message.new_empty(parcel.sizes, parcel.dtype));
  return wholes;
}

std::vector<Tensor> reduceScatterMany(at::TensorList tensors, Name mesh, Name name, at::IntArrayRef dims,
                                      SumType sumType) {
  const Axis& axis = axisOf(mesh, name);
  Shape sizes;
  for (size_t k = 0; k < std::min(tensors.size(), dims.size()); ++k)
    sizes.push_back(tensors[k].size(dims[k]));
  const std::vector<Parcel> parcels = parcelsFor(tensors, axis, dims, sizes, Shape(tensors.size()));
  if (!wantsOnlyShape(tensors[0], axis)) return scatterParcels(tensors, parcels, axis, sumType);
  std::vector<Tensor> parts;
  parts.reserve(parcels.size());
  for (const Parcel& parcel : parcels) parts.push_back(tensors[0].new_empty(parcel.sizesAt(axis.coordinate)));
  return parts;
}

Tensor exchangeCounts(const Tensor& tensor, Name mesh, Name name, at::IntArrayRef send,
                      at::IntArrayRef receive, Name kind) {
  const Axis& axis = axisOf(mesh, name);
  if (std::ssize(send) != axis.size || std::ssize(receive) != axis.size)
    refuse("exchange needs ", axis.size, " counts each way. Give one for each rank of axis '", name, "'.");
  if (wantsOnlyShape(tensor, axis)) return tensor.new_empty({c10::sum_integers(receive)});
  return Group(axis).allToAll(flat(tensor), send.vec(), receive.vec(), kind);
}

Tensor allGatherFlat(const Tensor& tensor, Name mesh, Name name, Name kind,
                     const std::optional<Tensor>& into) {
  const Axis& axis = axisOf(mesh, name);
  if (wantsOnlyShape(tensor, axis)) return tensor.new_empty({tensor.numel() * axis.size});
  return Group(axis).allGather(tensor, kind, into.value_or(Tensor()));
}

// Passes see through results but not through writes, and the executor knows which memory is spare. So for the
// two operators that reuse memory, a graph holds the plain ones.
Tensor recordedAllReduce(const Tensor& tensor, Name mesh, Name axis, SumType sumType, bool inPlace) {
  const Tensor sum = sumAcross(tensor, axisOf(mesh, axis), sumType);
  return inPlace ? tensor.copy_(sum) : sum;
}

Tensor recordedAllGather(const Tensor& tensor, Name mesh, Name name, Name /*kind*/,
                         const std::optional<Tensor>& /*into*/) {
  const Axis& axis = axisOf(mesh, name);
  return gatherAcross(tensor, axis, 0, Split::chunk(tensor.numel() * axis.size, axis.size));
}

template <auto kKernel, class... Arguments>
Tensor callCollective(const char* name, const Tensor& tensor, const Axis& axis, const Arguments&... rest) {
  static const auto op = typedOperator(name, kKernel);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  return op.call(tensor, axis.mesh, axis.name, rest...);
}

}  // namespace

Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype) {
  if (arriving.scalar_type() == dtype) return arriving;
  Tensor result = at::empty_like(arriving, dtype);
  Deferral::then([result, arriving] { result.copy_(arriving); });
  return result;
}

Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType, Memory memory) {
  if (isFree(tensor, axis)) return tensor;
  return memory == Memory::Needed
             ? callCollective<allReduce>("shardwright::all_reduce", tensor, axis, sumType)
             : callCollective<allReduceReusing>("shardwright::all_reduce_reusing", tensor, axis, sumType,
                                                false);
}

void sumInPlace(const Tensor& tensor, const Axis& axis, SumType sumType) {
  if (!isFree(tensor, axis))
    callCollective<allReduceReusing>("shardwright::all_reduce_reusing", tensor, axis, sumType, true);
}

Tensor sumAndScatter(const Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts,
                     SumType sumType) {
  if (!hasFewTurns(parts, axis.size)) {
    const Hop hop = scatteringHop(tensor.sizes().vec(), dim, parts, axis.size);
    return castOnArrival(sumByExchange(forTravel(tensor, sumType), axis, hop, sumType), tensor.scalar_type());
  }
  return callCollective<reduceScatter>("shardwright::reduce_scatter", tensor, axis, dim,
                                       runsOf(parts, axis.size), sumType);
}

Tensor gatherAcross(const Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts) {
  if (!hasFewTurns(parts, axis.size)) return gatherParts(tensor, axis, dim, parts);
  return callCollective<allGather>("shardwright::all_gather", tensor, axis, dim, runsOf(parts, axis.size),
                                   parts.size());
}

Tensor stackAcross(const Tensor& tensor, const Axis& axis) {
  at::DimVector sizes{axis.size};
  sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  if (isFree(tensor, axis)) return tensor.expand(sizes);
  return gatherFlat(flat(tensor), axis, "all_gather").view(sizes);
}

Tensor gatherFlat(const Tensor& tensor, const Axis& axis, std::string_view kind, const Tensor& into) {
  return callCollective<allGatherFlat>("shardwright::all_gather_flat", tensor, axis, std::string(kind),
                                       into.defined() ? std::optional(into) : std::nullopt);
}

Tensor exchangeFlat(const Tensor& tensor, const Axis& axis, at::IntArrayRef send, at::IntArrayRef receive,
                    std::string_view kind) {
  return callCollective<exchangeCounts>("shardwright::exchange", tensor, axis, send, receive,
                                        std::string(kind));
}

Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh) {
  cannotRecord("it broadcasts from the first rank");
  Tensor values = flat(tensor);
  if (values.is_alias_of(tensor)) values = values.clone();
  for (const Axis& axis : mesh.axes)
    if (axis.size > 1 && values.numel() > 0) values = Group(axis).broadcast(values);
  return inOrder(values.view(tensor.sizes()), tensor.strides());
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  const auto collective = [&](const char* name, const char* rest, const char* result, auto kernel) {
    const bool many = std::string_view(name).ends_with("_many");
    const std::string schema = text(name, many ? "(Tensor[] tensors" : "(Tensor tensor",
                                    ", str mesh, str axis", rest, ") -> ", result);
    m.def(conservative(schema.c_str()));
    m.impl(name, c10::DispatchKey::CompositeExplicitAutograd, kernel);
  };
  collective("all_reduce", ", ScalarType? sum_type=None", "Tensor", allReduce);
  collective("all_reduce_many", ", ScalarType? sum_type=None", "Tensor[]", allReduceMany);
  collective("reduce_scatter", ", int dim=0, int[] runs=[], ScalarType? sum_type=None", "Tensor",
             reduceScatter);
  collective("all_gather", ", int dim=0, int[] runs=[], int size=-1", "Tensor", allGather);
  collective("all_gather_many", ", int[] dims, int[] sizes, int[] dtypes", "Tensor", allGatherMany);
  m.def(
      "open_gathered(Tensor message, Tensor[] tensors, str mesh, str axis, int[] dims, int[] sizes, int[] "
      "dtypes) -> Tensor[]");
  m.impl("open_gathered", c10::DispatchKey::CompositeExplicitAutograd, openGathered);
  collective("reduce_scatter_many", ", int[] dims, ScalarType? sum_type=None", "Tensor[]", reduceScatterMany);
  collective("exchange", ", int[] send, int[] receive, str kind", "Tensor", exchangeCounts);

  collective("all_reduce_reusing", ", ScalarType? sum_type, bool in_place", "Tensor", allReduceReusing);
  collective("all_gather_flat", ", str kind, Tensor? into", "Tensor", allGatherFlat);
  m.impl("all_reduce_reusing", kRecordKey, recordedAllReduce);
  m.impl("all_gather_flat", kRecordKey, recordedAllGather);
}

}  // namespace shardwright
