// Collectives on local tensors of any shape and dtype. None changes its argument unless told to, and an
// axis of one rank is free.
#pragma once

#include "plugin/comm/memory.h"
#include "plugin/layout/route.h"

namespace shardwright {

/// The dtype in which a sum travels and accumulates. Without one, it travels as it is, and half precision
/// accumulates in float32 unless the backend reduces.
using SumType = std::optional<at::ScalarType>;

/// Whether a collective may overwrite its argument, because nobody will read that again.
enum class Memory : uint8_t { Needed, Spare };

/// The one transfer primitive. `piece` holds what the hop says this rank has; `into` receives what it needs.
/// With `add`, arrivals are added to `into`, in rank order.
void exchange(const Mesh& mesh, const Hop& hop, const Tensor& piece, const Tensor& into, bool add,
              std::string_view kind);

/// The ranks' tensors, which have one shape, along a new first dim.
Tensor stackAcross(const Tensor& tensor, const Axis& axis);
/// The same sum on every rank, bit for bit.
Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType = {},
                 Memory memory = Memory::Needed);
/// Whether that sum can be one call of the backend, which may then run by itself.
bool sumsInOneCall(const Axis& axis, at::ScalarType dtype, SumType sumType);
/// This rank's part of the sum, for a hop in which all ranks have the same box.
Tensor sumAndScatter(const Mesh& mesh, const Hop& hop, const Tensor& piece, SumType sumType = {});
/// The values that the mesh's first rank has.
Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh);

/// A collective's result in another dtype. Inside a Deferral it is filled once the result has come.
Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype);
/// The sizes of a tensor that holds `box`.
at::DimVector sizesOf(const Box& box);

}  // namespace shardwright
