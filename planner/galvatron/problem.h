#pragma once

// A search problem in Galvatron's terms. In this folder times are in ms and sizes in MB (2^20 bytes), as
// they are in its files.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/common/fit.h"
#include "planner/common/hardware.h"
#include "planner/layer_search/analytic/space.h"

namespace shardwright::planner::galvatron {

inline constexpr int kMostBatches = 4096;  // batch sizes in one search

// Galvatron's words for Schedule and Sharding.
inline constexpr std::array<std::string_view, 2> kPipelineTypes{"gpipe", "pipedream_flush"};
inline constexpr std::array<std::string_view, 3> kDataTypes{"ddp", "zero2", "zero3"};

// Galvatron's stages are equal, and the last takes what is left over.
inline std::vector<int> equalDivision(int layers, int stages) {
  std::vector<int> counts(stages, layers / stages);
  counts.back() += layers % stages;
  return counts;
}

enum class ProfileMode { kStatic, kBatch, kSequence };

struct Flags {
  ProfileMode timeMode = ProfileMode::kStatic;
  ProfileMode memoryMode = ProfileMode::kStatic;
  bool fp32 = false;
  bool asyncGradReduce = true;
  bool sequenceParallel = false;
  bool globalBuffer = true;
  bool fineGrained = true;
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
  int gpusPerNode = 0;
  int64_t memoryBytes = 0;
  Flags flags;
  // Its only schedule is the pipeline_type, and its first sharding the default_dp_type.
  Space space;

  Line layerForwardMs;  // against samples
  Line otherForwardMs;
  Json memory;
  Json allReduce;
  Json pointToPoint;
  Json collectiveTimes;
  Timings allReduceMs;
  Timings allToAllMs;
  double overlap = 1;

  int ranks() const { return space.ranks; }
  int elementBytes() const { return flags.fp32 ? 4 : 2; }
  // These point into `memory`.
  LayerMemory layerMemory() const;
  OtherMemory otherMemory(End end) const;
};

// Profile paths are absolute or relative to the problem's file.
Problem readProblem(const Json& json);

// The accurate model's inputs, from Galvatron's profiles.
Model toModel(const Problem& problem);
// The profiles do not give the speed of memory, which prices the optimizer; an A100's stands in.
Hardware toHardware(const Problem& problem);

// Galvatron's four hardware files, by name.
std::map<std::string, Json> hardwareFiles(const Hardware& hardware);

}  // namespace shardwright::planner::galvatron
