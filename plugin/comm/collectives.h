// Collectives on local tensors of any shape and dtype. None changes its argument, and an axis of one rank is
// free.
#pragma once

#include "plugin/comm/memory.h"
#include "plugin/layout/route.h"

namespace shardwright {

/// The dtype in which a sum travels and accumulates. Without one, it travels as it is and half precision
/// accumulates in float32.
using SumType = std::optional<at::ScalarType>;

/// The one transfer primitive. `piece` holds what the hop says this rank has; `into` receives what it needs.
/// With `add`, arrivals are added to `into`, in rank order.
void exchange(const Mesh& mesh, const Hop& hop, const Tensor& piece, const Tensor& into, bool add,
              std::string_view kind);

/// The ranks' tensors, which have one shape, along a new first dim.
Tensor stackAcross(const Tensor& tensor, const Axis& axis);
/// The same sum on every rank, bit for bit.
Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType = {});
/// This rank's part of the sum, for a hop in which all ranks have the same box.
Tensor sumAndScatter(const Mesh& mesh, const Hop& hop, const Tensor& piece, SumType sumType = {});
/// The values that the mesh's first rank has.
Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh);

/// The sizes of a tensor that holds `box`.
at::DimVector sizesOf(const Box& box);

}  // namespace shardwright
