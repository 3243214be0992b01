// Several tensors in one all-gather or one reduce-scatter.
//
// A message has a row for each rank, and a row has a slot for each tensor that can hold any rank's part of
// it.
#pragma once

#include "plugin/comm/collectives.h"

namespace shardwright {

/// A tensor whose parts lie on the ranks of one axis.
struct Parcel {
  /// Of the whole.
  Shape sizes;
  int64_t dim = 0;
  Split parts;
  /// The dtype in which a gather carries it.
  at::ScalarType dtype = at::kFloat;

  Shape sizesAt(int coordinate) const;
  bool isEven(int ranks) const;
};

/// Casts and copies this rank's parts into a message, and gathers that. The parts are not read afterwards.
/// One that is undefined leaves its slot unwritten.
Tensor gatherParcels(at::TensorList parts, const std::vector<Parcel>& parcels, const Axis& axis,
                     at::Device device);
/// The number of bytes in that message.
int64_t gatheredBytes(const std::vector<Parcel>& parcels, int ranks);
/// The wholes, once the message has arrived. They may lie in it.
std::vector<Tensor> openParcels(const Tensor& message, const std::vector<Parcel>& parcels, int ranks);

/// This rank's part of each sum. The tensors have one dtype, and the results share one buffer.
std::vector<Tensor> scatterParcels(at::TensorList wholes, const std::vector<Parcel>& parcels,
                                   const Axis& axis, SumType sumType);

}  // namespace shardwright
