// Remembers, for each range of memory, its last writer and its readers since.
#pragma once

#include "tests/simgpu/device/machine.h"

namespace simgpu {

/// Notes an access by the stream's latest work. Describes the race, if an earlier access conflicts with this
/// one and nothing orders the two.
std::string noteAccess(const Access& access, const std::string& name, const Stream& stream);

/// For memory that has gone back to the driver.
void forgetAccesses(const void* address, size_t bytes);

}  // namespace simgpu
