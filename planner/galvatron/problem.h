#pragma once

// A search problem in Galvatron's terms. In this folder times are in ms and sizes in MB (2^20 bytes), as
// they are in its files.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/common/fit.h"
#include "planner/layer_search/layer_plan.h"
#include "support/json.h"

namespace shardwright::planner::galvatron {

inline constexpr int kMostBatches = 4096;  // batch sizes in one search

enum class ProfileMode { kStatic, kBatch, kSequence };

struct Flags {
  ProfileMode timeMode = ProfileMode::kStatic;
  ProfileMode memoryMode = ProfileMode::kStatic;
  bool fp32 = false;
  Sharding defaultSharding = Sharding::kNone;
  Schedule schedule = Schedule::kGPipe;
  bool asyncGradReduce = true;
  bool sequenceParallel = false;
  bool globalBuffer = true;
  bool fineGrained = true;
  bool data = true;
  bool recompute = true;
  bool zero3 = true;
  bool embeddingTensor = true;
  bool embeddingUlysses = true;
  // The largest degrees; 1 where a kind is disabled.
  int maxTensor = 8;
  int maxUlysses = 8;
  int maxContext = 1;
  int maxStages = 8;
  int maxDegree = 8;  // max_tp_deg, which caps Ulysses too, even with tensor parallelism disabled
};

// Figures keyed by degree. They keep their place in the file, to name a key that is missing.
struct ByDegree {
  const Json* source = nullptr;
  double scale = 1;
  bool has(int degree) const { return source->find(std::to_string(degree)) != nullptr; }
  double at(int degree) const { return scale * source->at(std::to_string(degree)).nonNegative(); }
};

struct LayerMemory {
  double parameterMb = 0;   // at 4 bytes each
  ByDegree activationMb;    // per sample
  double checkpointMb = 0;  // per sample
};

enum class End { kOnly, kFirst, kLast };

struct OtherMemory {
  ByDegree statesMb;
  ByDegree activationMb;
};

// The two numbers in a key of the form <before><number><between><number><after>.
std::optional<std::array<int, 2>> numbersIn(const std::string& key, std::string_view before,
                                            std::string_view between, std::string_view after = "");

// Times of one collective against MB per rank, by group size.
using Timings = std::map<int, std::vector<Point>>;

struct Problem {
  int layers = 0;
  int hidden = 0;
  int sequence = 0;
  int nodes = 0;
  int gpusPerNode = 0;
  int64_t memoryBytes = 0;
  std::vector<int> batches;
  int microBatches = 0;  // 0: every divisor of the batch
  Flags flags;

  Line layerForwardMs;  // against samples
  Line otherForwardMs;
  Json memory;
  Json allReduce;
  Json pointToPoint;
  Json collectiveTimes;
  Timings allReduceMs;
  Timings allToAllMs;
  double overlap = 1;

  int ranks() const { return nodes * gpusPerNode; }
  int elementBytes() const { return flags.fp32 ? 4 : 2; }
  // These point into `memory`.
  LayerMemory layerMemory() const;
  OtherMemory otherMemory(End end) const;
};

bool isProblem(const Json& json);
// Profile paths are absolute or relative to the problem's file.
Problem readProblem(const Json& json);

}  // namespace shardwright::planner::galvatron
