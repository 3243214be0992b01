#pragma once

#include "planner/automatic/structure.h"

namespace shardwright::automatic {

/// Fills in a family's options and links from the rule of `use`, the first operator that computes with it.
void listOptions(const Step& step, const Event& use, Family& family);

}  // namespace shardwright::automatic
