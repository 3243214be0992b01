// A plan as text for people. Entries that differ only in a block's number share a row.
#include <algorithm>
#include <map>

#include "planner/model_search/model_plan.h"
#include "plugin/layout/notation.h"

namespace shardwright::model_search {
namespace {

using planner::cat;
using planner::formatBytes;
using Row = planner::Table::value_type;

// Joins rows such as "h.0.weight" and "h.1.weight" into "h.0-1.weight".
class Rows {
 public:
  void add(Row row) {
    const std::string name = planner::printable(row[0]);
    std::vector<std::string> parts = planner::split(name, '.');
    const auto number = std::ranges::find_if(parts, [](const std::string& part) {
      return !part.empty() && part.size() < 9 &&
             std::ranges::all_of(part, [](char c) { return c >= '0' && c <= '9'; });
    });
    row[0] = name;
    if (number == parts.end()) return rows_.push_back(std::move(row));
    const int index = std::stoi(*number);
    Row key = row;
    *number = "*";
    key[0] = planner::join(parts, ".");
    const auto run = runs_.find(key);
    if (run == runs_.end() || run->second.last + 1 != index) {
      runs_[key] = {rows_.size(), index, index};
      return rows_.push_back(std::move(row));
    }
    run->second.last = index;
    *number = cat(run->second.first, "-", index);
    rows_[run->second.row][0] = planner::join(parts, ".");
  }

  std::string text() const {
    std::string all;
    for (const std::string& line : planner::split(planner::trim(planner::formatTable(rows_, "llll")), '\n'))
      all += cat("\n", line);
    return all;
  }

 private:
  struct Numbers {
    size_t row;
    int first, last;
  };
  planner::Table rows_;
  std::map<Row, Numbers> runs_;
};

std::string parameterNote(const ModelPlan& plan, const ModelPlan::Entry& entry) {
  std::vector<std::string> notes;
  if (entry.placements.find('F') != std::string::npos)
    notes.emplace_back(entry.keepGathered ? "gathered once a step" : "gathered for each use");
  if (plan.pipelineRanks() > 1 && entry.home != Home::Block)
    notes.emplace_back(entry.home == Home::All     ? "every stage"
                       : entry.home == Home::First ? "first stage"
                                                   : "last stage");
  return planner::join(notes, ", ");
}

}  // namespace

std::string memoryParts(const Prediction& prediction) {
  return cat("parameters ", formatBytes(prediction.parameters), ", gradients ",
             formatBytes(prediction.gradients), ", optimizer ", formatBytes(prediction.optimizer),
             ", activations and buffers ", formatBytes(prediction.activations));
}

std::string table(const ModelPlan& plan) {
  std::string head = "Plan for";
  for (const auto& [name, size] : plan.mesh) head += cat(" ", planner::printable(name), "=", size);
  if (plan.microBatches > 1) head += cat(", ", plan.microBatches, " micro-batches");
  if (plan.pipelineRanks() > 1) head += cat(", ", plan.scheduleName());
  if (!plan.offload.empty()) head += cat(", offloading ", planner::join(plan.offload, " and "));
  if (const auto& figures = plan.predicted) {
    head += cat("\nPredicted per rank: a step takes ", planner::formatSeconds(figures->seconds),
                " and receives ", formatBytes(figures->traffic), "\nPeak memory ", formatBytes(figures->peak),
                ": ", memoryParts(*figures));
  }
  std::vector<std::string> axes;
  for (const ModelPlan::Axis& axis : plan.stageAxes()) axes.push_back(planner::printable(axis.name));
  Rows rows;
  rows.add({"name", "shape", planner::join(axes, ","), "note"});
  for (const ModelPlan::Entry& entry : plan.inputs)
    rows.add({entry.name, shapeText(entry.shape), entry.placements, "input"});
  for (const ModelPlan::Block& block : plan.blocks) {
    std::vector<std::string> notes;
    if (plan.pipelineRanks() > 1) notes.push_back(cat("stage ", block.stage));
    if (block.recompute) notes.emplace_back("recomputed");
    if (!notes.empty() || !block.input.empty())
      rows.add({block.name, "block", block.input, planner::join(notes, ", ")});
  }
  for (const ModelPlan::Entry& entry : plan.parameters)
    rows.add({entry.name, shapeText(entry.shape), entry.placements, parameterNote(plan, entry)});
  return head + "\n" + rows.text();
}

}  // namespace shardwright::model_search
