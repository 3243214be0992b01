#include "planner/model_search/layer_profile.h"

#include <set>

#include "planner/common/limits.h"
#include "planner/layer_search/model/model_file.h"
#include "planner/model_search/layer_tally.h"
#include "support/error.h"

namespace shardwright::model_search {
namespace {

// The embedding, a call of a block with all that runs before the next one, or the head.
struct ProfiledPart {
  std::string name;
  std::vector<const Event*> events;
  std::set<int> parameters;
};

// A model without blocks is one layer, between an empty embedding and an empty head.
std::vector<ProfiledPart> cutIntoParts(const Trace& step, const BlockClasses& classes) {
  std::vector<ProfiledPart> parts{{"embedding"}};
  std::vector<size_t> partOf;
  for (const Segment& segment : step.segments) {
    if (const auto block = classes.find(segment.block); block != classes.end()) {
      ProfiledPart& part = parts.emplace_back(block->second);
      for (int p = 0; p < std::ssize(step.parameters); ++p)
        if (segment.block.empty() || step.parameters[p].name.starts_with(segment.block + '.'))
          part.parameters.insert(p);
    }
    partOf.push_back(parts.size() - 1);
  }
  if (parts.size() == 1)
    support::fail("forward calls none of the model's layers. Call each as layer(x), not layer.forward(x).");
  if (parts.size() > planner::kMostLayers + 1)
    support::fail("the model has over ", planner::kMostLayers, " layers. Group them into larger blocks.");
  parts.push_back({"head"});
  if (step.segments.size() > 1) partOf.back() = parts.size() - 1;

  for (const Event& event : step.events) {
    if (event.kind != Event::Kind::Operator || event.backward) continue;
    ProfiledPart& part = parts[partOf[event.segment]];
    part.events.push_back(&event);
    if (!step.segments[event.segment].block.empty()) continue;
    for (const int number : event.operands)
      if (number >= 0 && step.tensors[number].parameter >= 0)
        part.parameters.insert(step.tensors[number].parameter);
  }
  return parts;
}

// A shared parameter counts where it is first used, an unused one with the embedding, and one that the
// embedding and the head share with both.
void countParameters(const Trace& step, const std::vector<ProfiledPart>& parts,
                     std::vector<planner::LayerType>& layers, double& tied) {
  for (int p = 0; p < std::ssize(step.parameters); ++p) {
    const auto count = static_cast<double>(product(step.tensors[step.parameters[p].tensor].shape));
    const auto first =
        std::ranges::find_if(parts, [&](const ProfiledPart& part) { return part.parameters.contains(p); });
    layers[first == parts.end() ? 0 : first - parts.begin()].parameters += count;
    if (first == parts.begin() && parts.back().parameters.contains(p)) {
      layers.back().parameters += count;
      tied += count;
    }
  }
}

}  // namespace

planner::Model profileLayers(const Trace& step, const BlockClasses& classes, int64_t batch) {
  const std::vector<ProfiledPart> parts = cutIntoParts(step, classes);
  LayerTally tally(step, static_cast<double>(batch));
  std::vector<planner::LayerType> layers;
  for (const ProfiledPart& part : parts) {
    layers.push_back(tally.addUp(part.events, &part == &parts.back()));
    layers.back().name = part.name;
  }
  planner::Model model;
  countParameters(step, parts, layers, model.tiedParameters);
  model.embedding = layers.front();
  model.embedding.inputBytes = layers[1].inputBytes;
  model.embedding.saved.whole += tally.savedForAll();
  model.head = layers.back();
  if (model.head.inputBytes == 0) model.head.inputBytes = layers[layers.size() - 2].inputBytes;

  std::map<std::string, int> types;
  for (size_t k = 1; k + 1 < layers.size(); ++k) {
    planner::Model alone;
    alone.head = layers[k];
    const auto [type, fresh] = types.try_emplace(modelToJson(alone).dump(), types.size());
    if (fresh) model.types.push_back(layers[k]);
    model.layers.push_back(type->second);
  }
  return model;
}

}  // namespace shardwright::model_search
