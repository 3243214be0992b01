#include "plugin/comm/parcels.h"
#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/split_with_sizes_copy.h>

#include <map>

namespace shardwright {
namespace {

int64_t slotOf(const Parcel& parcel, int ranks) {
  int64_t longest = 0;
  for (int q = 0; q < ranks; ++q) longest = std::max(longest, parcel.parts.count(q));
  return longest * product(parcel.sizes, 0, parcel.dim) * product(parcel.sizes, parcel.dim + 1);
}

// Whether the ranks' slots, one after another, are the whole in row-major order and then padding.
bool liesInOrder(const Parcel& parcel, int ranks) {
  return parcel.dim == 0 && parcel.parts == Split::chunk(parcel.sizes[0], ranks);
}

// Each slot starts where any of the dtypes may.
Shape slotBytes(const std::vector<Parcel>& parcels, int ranks) {
  int64_t unit = 1;
  for (const Parcel& parcel : parcels) unit = std::max<int64_t>(unit, c10::elementSize(parcel.dtype));
  Shape bytes;
  for (const Parcel& parcel : parcels)
    bytes.push_back(ceilDiv(slotOf(parcel, ranks) * c10::elementSize(parcel.dtype), unit) * unit);
  return bytes;
}

// Copies between a whole and `rows`, whose row q starts with rank q's part.
void rearrange(const Tensor& whole, const Tensor& rows, const Parcel& parcel, bool toRows) {
  std::vector<IndexSet> positions;
  positions.reserve(rows.size(0));
  for (int q = 0; q < rows.size(0); ++q) positions.push_back(parcel.parts.owned(q));
  if (const Tensor parts = byRank(whole, parcel.dim, positions); parts.defined()) {
    const Tensor slots = rows.narrow(1, 0, parts[0].numel()).view(parts.sizes());
    toRows ? slots.copy_(parts) : parts.copy_(slots);
    return;
  }
  const Box all = wholeBox(parcel.sizes);
  for (int q = 0; q < rows.size(0); ++q) {
    Box own = all;
    own[parcel.dim] = positions[q];
    const Tensor slot = rows[q].narrow(0, 0, volume(own)).view(sizesOf(own));
    toRows ? static_cast<void>(slot.copy_(take(whole, all, own))) : put(whole, all, own, slot, false);
  }
}

}  // namespace

Shape Parcel::sizesAt(int coordinate) const {
  Shape own = sizes;
  own[dim] = parts.count(coordinate);
  return own;
}

bool Parcel::isEven(int ranks) const { return slotOf(*this, ranks) * ranks == product(sizes); }

int64_t gatheredBytes(const std::vector<Parcel>& parcels, int ranks) {
  return ranks * c10::sum_integers(slotBytes(parcels, ranks));
}

Tensor gatherParcels(at::TensorList parts, const std::vector<Parcel>& parcels, const Axis& axis,
                     at::Device device) {
  const Shape bytes = slotBytes(parcels, axis.size);
  const Tensor message =
      at::empty({axis.size, c10::sum_integers(bytes)}, at::device(device).dtype(at::kByte));
  const Tensor row = message[axis.coordinate];
  // One kernel copies all the tensors of a pair of dtypes.
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::array<std::vector<Tensor>, 2>> copies;
  int64_t done = 0;
  for (size_t k = 0; k < parts.size(); done += bytes[k++]) {
    const Tensor& part = parts[k];
    if (!part.defined() || part.numel() == 0) continue;
    auto& [slots, sources] = copies[{parcels[k].dtype, part.scalar_type()}];
    slots.push_back(row.narrow(0, done, bytes[k]).view(parcels[k].dtype).narrow(0, 0, part.numel()));
    sources.push_back(flat(part));
  }
  for (const auto& [dtypes, lists] : copies) at::_foreach_copy_(lists[0], lists[1]);
  if (message.numel() == 0) return message.view(-1);
  return gatherFlat(row, axis, "all_gather", message.view(-1));
}

std::vector<Tensor> openParcels(const Tensor& message, const std::vector<Parcel>& parcels, int ranks) {
  const Shape bytes = slotBytes(parcels, ranks);
  const Tensor table = message.view({ranks, message.numel() / ranks});
  std::vector<Tensor> wholes;
  for (const int64_t width : bytes)
    wholes.push_back(bytes.size() == 1 ? table : table.new_empty({ranks, width}));
  if (bytes.size() > 1) at::split_with_sizes_copy_out(wholes, table, bytes, 1);
  for (size_t k = 0; k < parcels.size(); ++k) {
    const Parcel& parcel = parcels[k];
    if (bytes[k] == 0) {
      wholes[k] = table.new_empty(parcel.sizes, parcel.dtype);
      continue;
    }
    const Tensor rows = wholes[k].view(parcel.dtype);
    if (liesInOrder(parcel, ranks) && rows.size(1) == slotOf(parcel, ranks)) {
      wholes[k] = rows.view(-1).narrow(0, 0, product(parcel.sizes)).view(parcel.sizes);
    } else {
      wholes[k] = rows.new_empty(parcel.sizes);
      rearrange(wholes[k], rows, parcel, false);
    }
  }
  return wholes;
}

std::vector<Tensor> scatterParcels(at::TensorList wholes, const std::vector<Parcel>& parcels,
                                   const Axis& axis, SumType sumType) {
  const at::ScalarType dtype = wholes[0].scalar_type();
  if (!wholes[0].is_floating_point()) sumType = {};
  // Each of these is cut into the ranks' slots along dim 0.
  std::vector<Tensor> sources;
  int64_t width = 0;
  for (size_t k = 0; k < parcels.size(); ++k) {
    const int64_t slot = slotOf(parcels[k], axis.size);
    width += slot;
    if (slot == 0) continue;
    const bool inOrder = liesInOrder(parcels[k], axis.size);
    sources.push_back(inOrder ? flat(wholes[k]).view(parcels[k].sizes)
                              : wholes[k].new_empty({axis.size, slot}));
    if (!inOrder) rearrange(wholes[k], sources.back(), parcels[k], true);
  }
  Tensor message;
  if (sources.size() == 1 && sources[0].numel() == axis.size * width) {
    message = sources[0].to(sumType.value_or(dtype));
  } else {
    message = wholes[0].new_empty({axis.size, width}, sumType.value_or(dtype));
    if (width > 0) at::_chunk_cat_out(message, sources, 0, axis.size);
  }

  const Tensor arriving =
      sumAndScatter(message.view(-1), axis, 0, Split::chunk(message.numel(), axis.size), sumType);
  const Tensor row = castOnArrival(arriving, dtype);
  std::vector<Tensor> parts;
  int64_t done = 0;
  for (const Parcel& parcel : parcels) {
    const Shape sizes = parcel.sizesAt(axis.coordinate);
    parts.push_back(row.narrow(0, done, product(sizes)).view(sizes));
    done += slotOf(parcel, axis.size);
  }
  return parts;
}

}  // namespace shardwright
