#include "plugin/comm/memory.h"
#include <ATen/EmptyTensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/where.h>

#include <bit>
#include <numeric>

#include "plugin/comm/streams.h"

#include "plugin/comm/sums.h"

namespace shardwright {
namespace {

// Up to this many ranges are copied one by one, which needs no index tensor.
constexpr size_t kFewRanges = 3;

// If the positions are several ranges of one length at equal distances: a view of them, in which `dim` has
// become the ranges and the places in each.
Tensor combView(const Tensor& tensor, int64_t dim, const IndexSet& positions) {
  const std::vector<Range>& ranges = positions.ranges();
  if (ranges.size() < 2) return {};
  const int64_t length = ranges[0].size(), period = ranges[1].begin - ranges[0].begin;
  for (size_t k = 1; k < ranges.size(); ++k)
    if (ranges[k].size() != length || ranges[k].begin - ranges[k - 1].begin != period) return {};
  return tensor.narrow(dim, ranges[0].begin, positions.hull().size())
      .unfold(dim, length, period)
      .movedim(-1, dim + 1);
}

void putFrom(size_t dim, const Tensor& tensor, const Box& positions, const Tensor& values, bool add) {
  const auto scattered = [&](size_t d) {
    return positions[d].size() != tensor.size(static_cast<int64_t>(d));
  };
  while (dim < positions.size() && !scattered(dim)) ++dim;
  if (dim == positions.size()) {
    add ? addTerm(tensor, values) : tensor.copy_(values);
    return;
  }
  const auto d = static_cast<int64_t>(dim);
  bool last = true;
  for (size_t later = dim + 1; later < positions.size(); ++later) last &= !scattered(later);
  if (const Tensor comb = last ? combView(tensor, d, positions[dim]) : Tensor(); comb.defined()) {
    const Tensor source = values.unflatten(d, comb.sizes().slice(d, 2));
    add ? addTerm(comb, source) : comb.copy_(source);
    return;
  }
  if (last && positions[dim].ranges().size() > kFewRanges) {
    const Tensor index = indexTensor(positions[dim], tensor.device()), source = values.to(tensor.dtype());
    add ? tensor.index_add_(d, index, source) : tensor.index_copy_(d, index, source);
    return;
  }
  int64_t done = 0;
  for (const Range& range : positions[dim].ranges()) {
    putFrom(dim + 1, tensor.narrow(d, range.begin, range.size()), positions,
            values.narrow(d, done, range.size()), add);
    done += range.size();
  }
}

// Writes by index have no kernel for some dtypes, but a copy needs only their width.
Tensor indexable(const Tensor& tensor) {
  constexpr std::array kOfWidth{at::kChar, at::kShort, at::kInt, at::kLong};
  const at::ScalarType type = tensor.scalar_type();
  return isBarebonesUnsignedType(type) || isFloat8Type(type)
             ? tensor.view(kOfWidth.at(std::countr_zero(tensor.itemsize())))
             : tensor;
}

}  // namespace

at::DimVector denseStrides(at::IntArrayRef sizes, at::IntArrayRef like) {
  const auto dims = std::ssize(sizes);
  at::DimVector order, strides(dims);
  for (int64_t d = 0; d < dims; ++d) order.push_back(d);
  if (like.size() == sizes.size()) {
    // A broadcast dim has no place in memory, so it keeps its place in the order.
    at::DimVector placed;
    for (const int64_t d : order)
      if (like[d] != 0) placed.push_back(d);
    std::stable_sort(placed.begin(), placed.end(), [&](int64_t a, int64_t b) {
      return like[a] != like[b] ? like[a] > like[b] : sizes[a] > 1 && sizes[b] <= 1;
    });
    auto* next = placed.begin();
    for (int64_t& d : order)
      if (like[d] != 0) d = *next++;
  }
  int64_t stride = 1;
  for (int64_t k = dims - 1; k >= 0; --k) {
    strides[order[k]] = stride;
    stride *= std::max<int64_t>(sizes[order[k]], 1);
  }
  return strides;
}

Tensor emptyInOrder(at::IntArrayRef sizes, at::IntArrayRef like, const at::TensorOptions& options) {
  return at::empty_strided(sizes, denseStrides(sizes, like), options);
}

Tensor copyInOrder(const Tensor& tensor, at::IntArrayRef like) {
  return emptyInOrder(tensor.sizes(), like, tensor.options()).copy_(tensor);
}

bool hasStrides(const Tensor& tensor, at::IntArrayRef strides) {
  if (tensor.numel() == 0) return true;
  const at::IntArrayRef sizes = tensor.sizes(), actual = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d)
    if (sizes[d] > 1 && actual[d] != strides[d]) return false;
  return true;
}

Tensor inOrder(const Tensor& tensor, at::IntArrayRef like) {
  return hasStrides(tensor, denseStrides(tensor.sizes(), like)) ? tensor : copyInOrder(tensor, like);
}

Tensor restrided(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t shift) {
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                   tensor.key_set(), tensor.dtype());
  impl->set_sizes_and_strides(sizes, strides, tensor.storage_offset() + shift);
  return Tensor(std::move(impl));
}

Tensor flat(const Tensor& tensor) { return tensor.resolve_conj().resolve_neg().contiguous().view(-1); }

bool mayOverlap(at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 0) return false;
    if (sizes[d] > 1) dims.emplace_back(strides[d], sizes[d]);
  }
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

Tensor bytesOfElements(const Tensor& tensor) {
  at::DimVector sizes(tensor.sizes());
  sizes.push_back(tensor.element_size());
  return flat(tensor).as_strided({tensor.numel()}, {1}).view(at::kByte).view(sizes);
}

Tensor differsInBits(const Tensor& one, const Tensor& other) {
  return bytesOfElements(one).ne(bytesOfElements(other)).any(-1);
}

void putBack(const Tensor& tensor, const Tensor& copy) {
  if (!mayOverlap(tensor.sizes(), tensor.strides())) {
    tensor.copy_(copy);
    return;
  }
  const auto extent =
      static_cast<int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
  const Tensor memory = tensor.as_strided({extent}, {1});
  const Tensor places = at::arange(extent, at::device(tensor.device()).dtype(at::kLong))
                            .as_strided(tensor.sizes(), tensor.strides());
  // Unchanged elements go to a spare place at the end, since leaving them out would wait for a GPU.
  const Tensor scratch = at::cat({memory, memory.narrow(0, 0, 1)});
  indexable(scratch).index_put_({at::where(differsInBits(copy, tensor), places, extent)}, indexable(copy));
  memory.copy_(scratch.narrow(0, 0, extent));
}

Tensor withAlignedRows(const Tensor& tensor, int64_t unit) {
  if (tensor.dim() == 0 || tensor.numel() == 0) return tensor;
  bool aligned = tensor.stride(-1) == 1 && tensor.storage_offset() % unit == 0;
  Tensor stored = tensor;
  for (int64_t d = 0; d + 1 < tensor.dim(); ++d) {
    aligned &= tensor.stride(d) % unit == 0;
    if (tensor.stride(d) == 0) stored = stored.narrow(d, 0, 1);
  }
  if (aligned) return tensor;
  at::DimVector padded(stored.sizes());
  padded.back() = ceilDiv(padded.back(), unit) * unit;
  return tensor.new_empty(padded).narrow(-1, 0, tensor.size(-1)).copy_(stored).expand(tensor.sizes());
}

Tensor byRank(const Tensor& tensor, int64_t dim, const std::vector<IndexSet>& positions) {
  const auto ranks = std::ssize(positions), groups = std::ssize(positions[0].ranges());
  const int64_t length = groups == 0 ? 0 : positions[0].ranges()[0].size();
  if (length == 0 || groups * ranks * length != tensor.size(dim)) return {};
  for (int64_t q = 0; q < ranks; ++q) {
    if (std::ssize(positions[q].ranges()) != groups) return {};
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t begin = (g * ranks + q) * length;
      if (positions[q].ranges()[g] != Range{begin, begin + length}) return {};
    }
  }
  return tensor.unflatten(dim, {groups, ranks, length}).movedim(dim + 1, 0);
}

Tensor indexTensor(const IndexSet& set, at::Device device) {
  if (set.ranges().size() <= 1)
    return at::arange(set.hull().begin, set.hull().end, at::device(device).dtype(at::kLong));
  const Tensor index = at::empty({set.size()}, at::kLong);
  auto* next = index.mutable_data_ptr<int64_t>();
  for (const Range& range : set.ranges()) {
    std::iota(next, next + range.size(), range.begin);
    next += range.size();
  }
  return streams::upload(index, device);
}

Tensor take(const Tensor& tensor, const Box& held, const Box& wanted) {
  Tensor result = tensor;
  for (int64_t d = 0; d < std::ssize(held); ++d) {
    if (wanted[d].size() == held[d].size()) continue;
    const IndexSet positions = held[d].positionsOf(wanted[d]);
    if (positions.ranges().size() <= 1 || result.stride(d) == 0) {
      result = result.narrow(d, positions.hull().begin, positions.size());
    } else if (const Tensor comb = combView(result, d, positions); comb.defined()) {
      result = comb.contiguous().flatten(d, d + 1);
    } else {
      result = result.index_select(d, indexTensor(positions, tensor.device()));
    }
  }
  return result;
}

void put(const Tensor& tensor, const Box& held, const Box& wanted, const Tensor& values, bool add) {
  if (values.numel() == 0) return;
  Box positions;
  for (size_t d = 0; d < held.size(); ++d) positions.push_back(held[d].positionsOf(wanted[d]));
  if (!add && values.scalar_type() == tensor.scalar_type())
    return putFrom(0, indexable(tensor), positions, indexable(values), false);
  putFrom(0, tensor, positions, values, add);
}

}  // namespace shardwright
