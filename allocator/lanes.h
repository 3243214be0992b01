// The streams that the allocator has seen, and what it knows of the order of their work.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "allocator/device.h"

namespace shardwright::allocator {

struct StreamRef {
  Stream handle = 0;
  // False if its owner may destroy the stream: it is then used only in calls that concern its own blocks.
  bool lasting = true;
};

struct Lane {
  Stream stream = 0;
  uint32_t index = 0;
  bool lasting = false;
  bool allocates = false;
  uint64_t fencedAt = 0;         // its later work follows the uses of all blocks freed up to this tick
  uint64_t reachedMark = 0;      // marks count from 1
  std::deque<Event> marks;       // those after reachedMark
  std::vector<uint64_t> waited;  // by lane index: the latest mark that this lane has waited for
};

// A stream's use of a block. It ends at `mark`, which is 0 until an event has been recorded.
struct Use {
  Lane* lane;
  uint64_t mark;
  bool over() const { return mark != 0 && mark <= lane->reachedMark; }
};

void addUse(std::vector<Use>& uses, Lane& lane);

class Lanes {
 public:
  explicit Lanes(Device& device) : device_(device) {}

  Lane& of(StreamRef stream) {
    const bool same = latest_ && latest_->stream == stream.handle && latest_->lasting >= stream.lasting;
    return same ? *latest_ : lookUp(stream);
  }

  // Frees are stamped with a logical clock, so that one fence or synchronization covers all earlier ones.
  uint64_t tick() { return ++clock_; }
  uint64_t synchronizedAt() const { return synchronizedAt_; }

  uint64_t mark(Lane& lane);
  void poll();
  uint64_t progress() const { return progress_; }  // how many marks have been reached
  bool follows(const Lane& waiter, const Use& use) const;
  void wait(Lane& waiter, const Use& use);
  void order(Lane& waiter, const Lane& earlier);

  // Orders `waiter` after every lasting stream that allocates, not only after a block's owner. Programs
  // written for per-stream caches free a block that a second stream still reads, and make the owner wait
  // only before its next allocation (FSDP2 does so with gradients).
  void fence(Lane& waiter);
  void synchronize();

  // Streams on which a capture may begin at any moment, or has begun.
  void watch(Stream stream) { watched_.push_back(stream); }
  void unwatch(Stream stream);
  bool watching() const { return !watched_.empty(); }
  bool capturing(const Lane& lane) { return device_.capturing(lane.stream); }
  bool anyCapturing();

 private:
  Lane& lookUp(StreamRef stream);
  Event spareEvent();
  void retireMark(Lane& lane);

  Device& device_;
  std::deque<Lane> lanes_;
  std::unordered_map<Stream, Lane*> byStream_;
  Lane* latest_ = nullptr;
  std::vector<Event> spareEvents_;
  std::vector<Stream> watched_;
  uint64_t progress_ = 0;
  uint64_t clock_ = 0;
  uint64_t synchronizedAt_ = 0;
};

}  // namespace shardwright::allocator
