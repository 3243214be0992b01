#pragma once

#include <c10/core/ScalarType.h>

#include <span>

namespace shardwright::shared {

bool canAddUp(c10::ScalarType dtype);
/// Adds the terms element by element, in the order given, and half precision in float32. `sum` may be one of
/// them.
void addUp(std::byte* sum, std::span<const std::byte* const> terms, size_t bytes, c10::ScalarType dtype);

}  // namespace shardwright::shared
