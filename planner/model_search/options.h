#pragma once

#include "planner/model_search/structure.h"

namespace shardwright::model_search {

/// Fills in a family's options and links from the rule of `use`, the first operator that computes with it.
void listOptions(const Trace& step, const Event& use, Family& family);

}  // namespace shardwright::model_search
