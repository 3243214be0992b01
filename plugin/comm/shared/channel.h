// The shared memory of one group of ranks, and this rank's calls on it.
//
// Calls run one at a time, in the order of their start. Whoever waits for one runs it, so a call that is
// waited for at once wakes no thread. The channel's own thread runs those that nobody waits for yet, since
// other ranks may need them first.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "plugin/comm/shared/across_hosts.h"
#include "plugin/comm/shared/rounds.h"
#include "plugin/comm/shared/segment.h"

namespace shardwright::shared {

class Channel {
 public:
  using Call = std::function<void(Collectives&)>;
  /// Every rank's address, given this one's. It is a collective of some other transport.
  using Gather = c10::function_ref<std::vector<Segment::Address>(const Segment::Address&)>;

  /// A collective. It returns null on all ranks unless those of each host can map one segment. The other
  /// ranks count this one as gone once `isWanted`, which any thread may call, is false.
  static std::shared_ptr<Channel> join(const Hosts& hosts, Gather gather, std::function<bool()> isWanted);

  Channel(std::unique_ptr<Segment> segment, Hosts hosts);

  bool spansHosts() const { return hosts_.count() > 1; }

  /// Runs a call after those that have started, and waits for it.
  void run(Call call, Sleeper sleeper);
  /// Returns the call's number. The memory that it uses must live until `isDone`. The channel's thread is
  /// woken for a call of many `bytes`; a small one costs less than the waking.
  uint64_t start(Call call, size_t bytes);
  /// Waits for that call and all before it. After a failure, every later call fails too.
  void finish(uint64_t number, Sleeper sleeper);
  bool isDone(uint64_t number);

  /// As Rounds::meet, on one host. It neither waits for calls that have started, nor pairs with one.
  void meet(Bytes rows, size_t ownBytes, Sleeper sleeper);

 private:
  using Lock = std::unique_lock<std::mutex>;

  Presence& presence(int rank) const { return reinterpret_cast<Presence*>(segment_->data())[rank]; }
  bool hasCoreEach() const;
  void finish(Lock& lock, uint64_t number, Sleeper sleeper);
  void runNext(Lock& lock, Sleeper sleeper);
  void giveUp(const std::exception_ptr& failure);
  void serve(const std::function<bool()>& isWanted);

  std::unique_ptr<Segment> segment_;
  Hosts hosts_;
  Board meetings_, calls_;
  std::mutex meeting_, mutex_;
  std::condition_variable started_, ended_;
  std::deque<Call> queue_;
  uint64_t count_ = 0, done_ = 0, lastStarted_ = 0;
  bool running_ = false, dormant_ = true;
  std::exception_ptr failure_;
};

}  // namespace shardwright::shared
