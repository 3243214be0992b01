#include "planner/layer_search/summary.h"

#include <algorithm>

#include "support/text.h"

namespace shardwright::planner {

std::string summarize(const Model& model) {
  const double count = model.parameters();
  const bool unfused = std::ranges::any_of(
      model.types, [](const LayerType& t) { return !t.attentions.empty() && !t.attentions[0].fused; });
  return cat("Model     ", model.name.empty() ? "" : printable(model.name) + ": ",
             count >= 1e9 ? fixed(count / 1e9, 2) + "B" : fixed(count / 1e6, 2) + "M", " parameters, ",
             model.layers.size(), " layers",
             model.types.size() > 1 ? cat(" of ", model.types.size(), " types") : "", ", sequence ",
             model.sequence, ", ", kPrecisionNames[static_cast<int>(model.precision)],
             unfused ? ", unfused attention" : "", "\n");
}

std::string summarize(const Hardware& hardware, int ranks) {
  return cat("Hardware  ", ranks, " x ", hardware.name, ", ", std::min(ranks, hardware.ranksPerNode),
             " per node, ", formatBytes(1.0 * hardware.memoryBytes), " each\n");
}

}  // namespace shardwright::planner
