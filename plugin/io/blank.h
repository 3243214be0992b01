// A blank tensor has its memory but no values yet: a parameter of a model that was built on the meta device.
#pragma once

#include "plugin/tensor/value.h"

namespace shardwright {

/// The write counter starts at a number that counting never reaches, so any write ends the state.
constexpr uint64_t kBlankStamp = uint64_t{1} << 63;

inline void markBlank(Record& record) { record.writes = kBlankStamp; }
inline bool isBlank(const Record& record) { return record.stamp() == kBlankStamp; }

}  // namespace shardwright
