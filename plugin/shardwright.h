// What a C++ program needs to shard tensors. After that, ATen's own operators run on them.
#pragma once

#include "plugin/comm/traffic.h"
#include "plugin/io/file_blocks.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/api.h"
