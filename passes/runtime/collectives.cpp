#include "passes/runtime/collectives.h"
#include <ATen/ops/cat.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "plugin/comm/group.h"
#include "plugin/comm/observer.h"
#include "plugin/comm/parcels.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/differentiable.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::passes {
namespace {

using Name = const std::string&;

Split partsFrom(at::IntArrayRef runs, int64_t size, int ranks) {
  if (runs.empty() || size == 0) return Split::chunk(size, ranks);
  if (std::ranges::min(runs) < 0 || std::ranges::max(runs) == 0)
    refuse("runs=", runs, " cuts nothing. Give each rank's length in turn, none below 0.");
  std::vector<Run> pattern;
  pattern.reserve(runs.size());
  for (size_t k = 0; k < runs.size(); ++k) pattern.push_back({runs[k], static_cast<int>(k % ranks)});
  return {size, pattern};
}

// From the whole, which every rank has, to each rank's part of `dim`.
Hop scatteringHop(at::IntArrayRef sizes, int64_t dim, const Split& parts, int ranks) {
  Box whole;
  for (const int64_t size : sizes) whole.emplace_back(Range{0, size});
  Hop hop{0, std::vector(ranks, whole), std::vector(ranks, whole)};
  for (int q = 0; q < ranks; ++q) hop.need[q][dim] = parts.owned(q);
  return hop;
}

int64_t gatheredSize(const Tensor& tensor, int64_t dim, int64_t size, const Axis& axis) {
  return size < 0 ? tensor.size(dim) * axis.size : size;
}

Tensor allReduce(const Tensor& tensor, Name mesh, Name axis, SumType sumType) {
  if (tensor.is_meta()) return tensor.new_empty(tensor.sizes());
  const Tensor sum = sumAcross(tensor, axisOf(mesh, axis), sumType);
  return sum.is_same(tensor) ? tensor.clone(at::MemoryFormat::Contiguous) : sum;
}

std::vector<Tensor> allReduceMany(at::TensorList tensors, Name mesh, Name axis, SumType sumType) {
  std::vector<Tensor> parts;
  for (const Tensor& tensor : tensors)
    parts.push_back(tensor.is_meta() ? tensor.new_empty(tensor.sizes()) : flat(tensor));
  if (parts.empty() || parts[0].is_meta()) return parts;
  const Tensor sums = sumAcross(at::cat(parts), axisOf(mesh, axis), sumType, Memory::Spare);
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
  const Hop hop = scatteringHop(tensor.sizes(), dim, partsFrom(runs, tensor.size(dim), axis.size), axis.size);
  if (tensor.is_meta()) return tensor.new_empty(sizesOf(hop.need[axis.coordinate]));
  return sumAndScatter(Mesh{"", {axis}}, hop, tensor, sumType);
}

Tensor allGather(const Tensor& tensor, Name mesh, Name name, int64_t dim, at::IntArrayRef runs,
                 int64_t size) {
  const Axis& axis = axisOf(mesh, name);
  dim = c10::maybe_wrap_dim(dim, tensor.dim(), false);
  Shape sizes = tensor.sizes().vec();
  sizes[dim] = gatheredSize(tensor, dim, size, axis);
  const Split parts = partsFrom(runs, sizes[dim], axis.size);
  if (parts.count(axis.coordinate) != tensor.size(dim))
    refuse("all_gather expects ", parts.count(axis.coordinate), " indices of dim ", dim,
           " from this rank, but got ", tensor.size(dim), ". Correct size= or runs=.");
  Tensor whole = emptyInOrder(sizes, tensor.strides(), tensor.options());
  if (!tensor.is_meta())
    exchange(Mesh{"", {axis}}, scatteringHop(sizes, dim, parts, axis.size).reversed(), tensor, whole, false,
             "all_gather");
  return whole;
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
  if (tensors[0].is_meta()) return tensors[0].new_empty({gatheredBytes(parcels, axis.size)}, at::kByte);
  return gatherParcels(tensors, parcels, axis, tensors[0].device());
}

std::vector<Tensor> openGathered(const Tensor& message, at::TensorList tensors, Name mesh, Name name,
                                 at::IntArrayRef dims, at::IntArrayRef sizes, at::IntArrayRef dtypes) {
  const Axis& axis = axisOf(mesh, name);
  const std::vector<Parcel> parcels = parcelsFor(tensors, axis, dims, sizes, dtypes);
  if (!message.is_meta())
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
  if (!tensors[0].is_meta()) return scatterParcels(tensors, parcels, axis, sumType);
  std::vector<Tensor> parts;
  parts.reserve(parcels.size());
  for (const Parcel& parcel : parcels) parts.push_back(tensors[0].new_empty(parcel.sizesAt(axis.coordinate)));
  return parts;
}

// For code that runs a graph by other means: collectives between begin() and end() only start.
struct Flight : torch::CustomClassHolder {
  Deferral::Steps steps;
  std::optional<Deferral> open;
};

Tensor exchangeFlat(const Tensor& tensor, Name mesh, Name name, at::IntArrayRef send, at::IntArrayRef receive,
                    Name kind) {
  const Axis& axis = axisOf(mesh, name);
  if (std::ssize(send) != axis.size || std::ssize(receive) != axis.size)
    refuse("exchange needs ", axis.size, " counts each way. Give one for each rank of axis '", name, "'.");
  if (tensor.is_meta()) return tensor.new_empty({c10::sum_integers(receive)});
  return Group(axis).allToAll(flat(tensor), send.vec(), receive.vec(), kind);
}

template <class Kernel>
auto typedOperator(const char* name, Kernel* /*likeThis*/) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

Tensor withGradient(const Tensor& tensor, c10::function_ref<Tensor()> forward,
                    std::function<Tensor(const Tensor&)> backward) {
  if (isSharded(tensor) && !valueOf(tensor).layout()->isWhole())
    refuse("a collective got the sharded tensor ", describe(tensor),
           ". Pass it sw.local(x), or use sw.reshard.");
  return differentiable(tensor, forward, std::move(backward));
}

// As in Megatron: every rank goes on with the same sum, so each already has the sum's whole gradient.
Tensor trackedAllReduce(const Tensor& tensor, Name mesh, Name axis, SumType sumType) {
  static const auto op = typedOperator("shardwright::all_reduce", allReduce);
  return withGradient(tensor, [&] { return op.call(tensor, mesh, axis, sumType); }, std::identity());
}

Tensor sumGradient(const Tensor& tensor, Name mesh, Name axis) {
  axisOf(mesh, axis);
  return withGradient(
      tensor, [&] { return tensor.clone(); },
      [=](const Tensor& gradient) { return trackedAllReduce(gradient, mesh, axis, {}); });
}

Tensor trackedAllGather(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                        int64_t size);

Tensor trackedReduceScatter(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                            SumType sumType) {
  static const auto op = typedOperator("shardwright::reduce_scatter", reduceScatter);
  return withGradient(
      tensor, [&] { return op.call(tensor, mesh, axis, dim, runs, sumType); },
      [=, runs = runs.vec(), size = tensor.size(dim)](const Tensor& gradient) {
        return trackedAllGather(gradient, mesh, axis, dim, runs, size);
      });
}

Tensor trackedAllGather(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                        int64_t size) {
  static const auto op = typedOperator("shardwright::all_gather", allGather);
  return withGradient(
      tensor, [&] { return op.call(tensor, mesh, axis, dim, runs, size); },
      [=, runs = runs.vec()](const Tensor& gradient) {
        return trackedReduceScatter(gradient, mesh, axis, dim, runs, {});
      });
}

// Unlike as_strided, it does not depend on where the tensor starts in its storage.
Tensor restride(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t shift) {
  return tensor.as_strided(sizes, strides, tensor.storage_offset() + shift);
}

}  // namespace

const Axis& axisOf(const std::string& mesh, const std::string& axis) {
  const Mesh& found = Mesh::named(mesh);
  return found.axes[found.axisNamed(axis)];
}

Shape runsOf(const Split& parts, int ranks) {
  Shape runs;
  if (parts == Split::chunk(parts.size(), ranks)) return runs;
  for (const Run& run : parts.pattern()) {
    while (std::ssize(runs) % ranks != run.owner) runs.push_back(0);
    runs.push_back(run.length);
  }
  return runs;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  // TorchScript must neither drop nor reorder a collective.
  const auto collective = [&](const char* name, const char* rest, const char* result, auto kernel) {
    const bool many = std::string_view(name).ends_with("_many");
    const std::string schema = text(name, many ? "(Tensor[] tensors" : "(Tensor tensor",
                                    ", str mesh, str axis", rest, ") -> ", result);
    m.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE));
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
  collective("exchange", ", int[] send, int[] receive, str kind", "Tensor", exchangeFlat);
  m.impl("all_reduce", c10::DispatchKey::Autograd, trackedAllReduce);
  m.impl("reduce_scatter", c10::DispatchKey::Autograd, trackedReduceScatter);
  m.impl("all_gather", c10::DispatchKey::Autograd, trackedAllGather);
  m.def(torch::schema("sum_gradient(Tensor tensor, str mesh, str axis) -> Tensor",
                      c10::AliasAnalysisKind::CONSERVATIVE),
        sumGradient);

  // The executor does the waiting; outside it, collectives have finished when they return.
  m.def("wait(Tensor[] tensors) -> ()");
  m.impl("wait", c10::DispatchKey::CompositeExplicitAutograd, [](at::TensorList) {});
  using Held = const c10::intrusive_ptr<Flight>&;
  m.class_<Flight>("Flight")
      .def(torch::init<>())
      .def("begin", [](Held flight) { flight->open.emplace(flight->steps); })
      .def("end", [](Held flight) { flight->open.reset(); })
      .def("wait", [](Held flight) { Deferral::run(flight->steps); });
  m.def("restride(Tensor(a) tensor, int[] sizes, int[] strides, int shift) -> Tensor(a)", restride);
}

}  // namespace shardwright::passes
