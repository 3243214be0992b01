#include "planner/accurate/accurate_model.h"

#include <algorithm>

#include "planner/accurate/frame_search.h"

namespace shardwright::planner {

AccurateModel::AccurateModel(Model model, const Hardware& hardware, Space space)
    : model_(std::move(model)),
      hardware_(hardware.forRanks(space.ranks)),
      space_(std::move(space)),
      tables_(std::make_unique<FrameTables>(model_, hardware_, space_)) {}

AccurateModel::~AccurateModel() = default;

std::vector<FrameBound> AccurateModel::frames() {
  double perSample = leastSecondsPerSample(model_.head, hardware_, model_.precision);
  for (const int type : model_.layers)
    perSample += leastSecondsPerSample(model_.types[type], hardware_, model_.precision);
  std::vector<FrameBound> frames;
  for (const Frame& frame : spaceFrames(space_, static_cast<int>(model_.layers.size()), model_.sequence)) {
    const double slots = PipelineCost(model_, hardware_, space_.ranks, frame).slots();
    frames.push_back({frame, slots * frame.samples() * perSample / space_.ranks});
  }
  return frames;
}

double AccurateModel::bound(const Frame& frame) { return FrameSearch(*tables_, frame).bound(); }

FrameResult AccurateModel::solve(const Frame& frame, double seconds) {
  return {FrameSearch(*tables_, frame).solve(seconds)};
}

std::optional<int64_t> AccurateModel::leastMemory() {
  std::vector<Frame> frames = spaceFrames(space_, static_cast<int>(model_.layers.size()), model_.sequence);
  std::ranges::stable_sort(frames, {}, &Frame::samples);
  double least = kInfinity;
  for (const Frame& frame : frames) least = FrameSearch(*tables_, frame).leastBytes(least);
  if (least == kInfinity) return std::nullopt;
  return wholeBytes(least) + hardware_.reservedBytes;
}

}  // namespace shardwright::planner
