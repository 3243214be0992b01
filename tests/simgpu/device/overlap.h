// Counts the collectives that a GPU could run beside a matrix product, since nothing orders the two.
#pragma once

#include "tests/simgpu/device/machine.h"

namespace simgpu {

/// Both describe the stream's latest work.
void noteKernel(const std::string& name, const Stream& stream);
void noteCollective(size_t bytes, const Stream& stream);

}  // namespace simgpu
