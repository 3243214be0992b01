#include "planner/layer_search/analytic/analytic_model.h"

#include <algorithm>

#include "planner/layer_search/analytic/frame_search.h"

namespace shardwright::planner {

AnalyticModel::AnalyticModel(Model model, const Hardware& hardware, Space space)
    : model_(std::move(model)),
      hardware_(hardware.forRanks(space.ranks)),
      space_(std::move(space)),
      tables_(std::make_unique<FrameTables>(model_, hardware_, space_)) {}

AnalyticModel::~AnalyticModel() = default;

std::vector<FrameBound> AnalyticModel::frames() {
  double perSample = leastSecondsPerSample(model_.head, hardware_, model_.precision);
  for (const int type : model_.layers)
    perSample += leastSecondsPerSample(model_.types[type], hardware_, model_.precision);
  const std::vector<Frame> all = spaceFrames(space_, static_cast<int>(model_.layers.size()), model_.sequence);
  // Where nothing fits, no plan would ever cut the search short.
  const auto usable = static_cast<double>(hardware_.memoryBytes - hardware_.reservedBytes);
  if (leastBytes(all, usable) > usable) return {};
  std::vector<FrameBound> frames;
  for (const Frame& frame : all) {
    const double slots = frame.pipeline().slots();
    frames.push_back({frame, slots * frame.samples() * perSample / space_.ranks});
  }
  return frames;
}

double AnalyticModel::roughBound(const Frame& frame) {
  if (frame.stages == 1) return 0;  // it would be shared with no other frame
  const auto [entry, added] =
      slotBounds_.try_emplace({frame.stages, frame.samples(), std::min(frame.microBatches, 2)});
  if (added) entry->second = FrameSearch(*tables_, frame).slotBound();
  return entry->second * frame.pipeline().slots();
}

double AnalyticModel::bound(const Frame& frame) { return FrameSearch(*tables_, frame).bound(); }

FrameResult AnalyticModel::solve(const Frame& frame, double seconds) {
  return {FrameSearch(*tables_, frame).solve(seconds)};
}

double AnalyticModel::leastBytes(std::vector<Frame> frames, double enough) {
  std::ranges::stable_sort(frames, {}, &Frame::samples);
  double least = kInfinity;
  // A frame cannot need less than an earlier one that allows the same strategies and holds no more in flight.
  std::map<std::array<int, 5>, double> fewestInFlight;
  for (const Frame& frame : frames) {
    const double inFlight = frame.pipeline().inFlight(0);
    const auto [entry, added] = fewestInFlight.try_emplace(
        {frame.stages, frame.interleave, static_cast<int>(frame.schedule), std::min(frame.microBatches, 2),
         std::gcd(frame.samples(), space_.ranks / frame.stages)},
        inFlight);
    if (!added && entry->second <= inFlight) continue;
    entry->second = inFlight;
    least = FrameSearch(*tables_, frame).leastBytes(least);
    if (least <= enough) break;
  }
  return least;
}

std::optional<int64_t> AnalyticModel::leastMemory() {
  const double least =
      leastBytes(spaceFrames(space_, static_cast<int>(model_.layers.size()), model_.sequence), 0);
  if (least == kInfinity) return std::nullopt;
  return wholeBytes(least) + hardware_.reservedBytes;
}

}  // namespace shardwright::planner
