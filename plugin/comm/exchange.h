// Moving boxes of indices between the ranks of an axis: packing them, one collective, and unpacking.
#pragma once

#include "plugin/comm/memory.h"
#include "plugin/layout/route.h"

namespace shardwright {

/// The one transfer primitive. `piece` holds what the hop says this rank has; `into` receives what it needs.
/// With `add`, arrivals are added to `into`, in rank order.
void exchange(const Mesh& mesh, const Hop& hop, const Tensor& piece, const Tensor& into, bool add,
              std::string_view kind);

/// The sizes of a tensor that holds `box`.
at::DimVector sizesOf(const Box& box);
/// The length of a message that can hold any of these boxes, if they are near enough in size; else 0.
int64_t slotFor(const std::vector<Box>& boxes, const Axis& axis);
/// The view of byRank, for parts of `held` that differ from it in one dim.
Tensor partsByRank(const Tensor& tensor, const Box& held, const std::vector<Box>& parts);
/// Message q starts `room[q - 1]` elements after the one before. One without room is left out.
Tensor pack(const Tensor& piece, const Box& held, const std::vector<Box>& messages, const Shape& room);

}  // namespace shardwright
