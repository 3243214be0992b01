#include "allocator/lanes.h"

#include <algorithm>

namespace shardwright::allocator {

void addUse(std::vector<Use>& uses, Lane& lane) {
  if (std::ranges::find(uses, &lane, &Use::lane) == uses.end()) uses.push_back({&lane, 0});
}

Lane& Lanes::lookUp(StreamRef stream) {
  Lane*& lane = byStream_[stream.handle];
  if (!lane) {
    lane = &lanes_.emplace_back();
    lane->stream = stream.handle;
    lane->index = static_cast<uint32_t>(lanes_.size() - 1);
  }
  if (stream.lasting && !lane->lasting) {
    lane->lasting = true;
    if (lane->allocates) {  // earlier fences left it out
      for (Lane& other : lanes_) other.fencedAt = 0;
    }
  }
  latest_ = lane;
  return *lane;
}

// The event stays in the list, so that it is not lost if recording it fails.
Event Lanes::spareEvent() {
  if (spareEvents_.empty()) spareEvents_.push_back(device_.createEvent());
  return spareEvents_.back();
}

uint64_t Lanes::mark(Lane& lane) {
  const Event event = spareEvent();
  device_.record(event, lane.stream);
  lane.marks.push_back(event);
  spareEvents_.pop_back();
  return lane.reachedMark + lane.marks.size();
}

void Lanes::retireMark(Lane& lane) {
  spareEvents_.push_back(lane.marks.front());
  lane.marks.pop_front();
  lane.reachedMark++;
  progress_++;
}

void Lanes::poll() {
  for (Lane& lane : lanes_) {
    while (!lane.marks.empty() && device_.reached(lane.marks.front())) retireMark(lane);
  }
}

bool Lanes::follows(const Lane& waiter, const Use& use) const {
  if (use.mark == 0) return false;
  const uint32_t index = use.lane->index;
  return use.over() || use.lane == &waiter ||
         (index < waiter.waited.size() && waiter.waited[index] >= use.mark);
}

void Lanes::wait(Lane& waiter, const Use& use) {
  if (follows(waiter, use)) return;
  device_.wait(waiter.stream, use.lane->marks.at(use.mark - use.lane->reachedMark - 1));
  waiter.waited.resize(lanes_.size());
  waiter.waited[use.lane->index] = use.mark;
}

void Lanes::order(Lane& waiter, const Lane& earlier) {
  if (&waiter == &earlier) return;
  const Event event = spareEvent();  // a wait takes the event's state at the call, so it is spare again
  device_.record(event, earlier.stream);
  device_.wait(waiter.stream, event);
}

void Lanes::fence(Lane& waiter) {
  for (const Lane& lane : lanes_) {
    if (lane.allocates && lane.lasting) order(waiter, lane);
  }
  waiter.fencedAt = clock_;
}

void Lanes::synchronize() {
  device_.synchronize();
  synchronizedAt_ = clock_;
  for (Lane& lane : lanes_) {
    while (!lane.marks.empty()) retireMark(lane);
  }
}

void Lanes::unwatch(Stream stream) { watched_.erase(std::ranges::find(watched_, stream)); }

bool Lanes::anyCapturing() {
  return std::ranges::any_of(watched_, [&](Stream stream) { return device_.capturing(stream); }) ||
         std::ranges::any_of(lanes_, [&](const Lane& lane) { return lane.lasting && capturing(lane); });
}

}  // namespace shardwright::allocator
