// Collectives on local tensors of any shape and dtype. Each is a call of an operator, such as
// shardwright::all_reduce, so eager code and graphs run the same kernels, and the recorder sees them as it
// sees any other. None is differentiable, and none changes its argument unless told to.
#pragma once

#include "plugin/comm/exchange.h"

namespace shardwright {

/// The dtype in which a sum travels and accumulates. Without one, it travels as it is, and half precision
/// accumulates in float32 unless the backend reduces.
using SumType = std::optional<at::ScalarType>;

/// Whether a collective may overwrite its argument, because nobody will read that again.
enum class Memory : uint8_t { Needed, Spare };

/// The same sum on every rank, bit for bit. An axis of one rank is free.
Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType = {},
                 Memory memory = Memory::Needed);
/// The same into `tensor` itself. Where the backend can, it needs no second buffer and runs by itself.
void sumInPlace(const Tensor& tensor, const Axis& axis, SumType sumType);
/// This rank's part of the sum. `parts` gives each index of `dim` of the whole to a rank.
Tensor sumAndScatter(const Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts,
                     SumType sumType);
/// The whole, of which `tensor` is this rank's part.
Tensor gatherAcross(const Tensor& tensor, const Axis& axis, int64_t dim, const Split& parts);
/// The ranks' tensors, which have one shape, along a new first dim. An axis of one rank is free.
Tensor stackAcross(const Tensor& tensor, const Axis& axis);

/// These two take flat, contiguous tensors. `kind` is the name in the traffic log.
/// The result is `into`, if that is given and can be. `tensor` may be this rank's own part of it.
Tensor gatherFlat(const Tensor& tensor, const Axis& axis, std::string_view kind, const Tensor& into = {});
/// Counts are in elements, one per rank.
Tensor exchangeFlat(const Tensor& tensor, const Axis& axis, at::IntArrayRef send, at::IntArrayRef receive,
                    std::string_view kind);

/// The values that the mesh's first rank has. No graph can hold this.
Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh);

/// A collective's result in another dtype. Inside a Deferral it is filled once the result has come.
Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype);

}  // namespace shardwright
