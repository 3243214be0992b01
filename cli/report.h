#pragma once

#include <string>
#include <vector>

#include "planner/layer_search/search.h"

namespace shardwright::cli {

// The plan, and where its time and memory go.
std::string reportPlan(const planner::RankedPlan& ranked, int64_t budget);
// All plans but the first.
std::string reportRunnersUp(const std::vector<planner::RankedPlan>& plans);

// Adds the parts of the step time and of each stage's memory, and each layer's price.
void addDetails(planner::Json& json, const planner::RankedPlan& ranked, int64_t budget);

void warn(const std::string& text);
void print(const std::string& text);

}  // namespace shardwright::cli
