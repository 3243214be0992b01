// What the ranks must have alike, and compare at a later meeting of their hosts.
//
// An accelerator's values are copied to pinned memory in the stream's order. Each meeting carries a hash of
// those that had arrived on all ranks by the one before it. Only if the hashes differ do the ranks look at
// each value, and allow for rounding.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <deque>
#include <map>
#include <mutex>

#include "plugin/layout/layout.h"

namespace shardwright {

/// A copy of a small tensor that is on the host, or on its way there.
class HostSample {
 public:
  explicit HostSample(const at::Tensor& tensor);

  bool hasArrived() const { return !arrival_ || arrival_->query(); }
  void await() const;
  /// These two need it to have arrived.
  const at::Tensor& values() const { return values_; }
  uint64_t hash() const;

 private:
  at::Tensor values_;
  std::optional<c10::Event> arrival_;
  mutable std::optional<uint64_t> hash_;
};

/// Some things that all ranks add to a backlog at the same point.
struct Readings {
  struct Entry {
    /// An error calls it `before + op + after`.
    const char* op = "";
    /// Either a tensor, whose floating values may differ by rounding unless they come from the host,
    std::shared_ptr<const HostSample> sample;
    bool mayRound = false;
    /// or a hash, and a sum of logarithms to which rounding may add a little.
    uint64_t exact = 0;
    double logSum = 0;
  };

  std::string before, after;
  /// A bit for each axis along which the ranks must agree.
  unsigned axes = ~0U;
  /// Ranks for which this differs have run other operators, and cannot be compared.
  uint64_t form = 0;
  std::vector<Entry> entries;
  /// In place of the usual one.
  std::string remedy;
  /// The ranks may have met the entries in any order, as in a loop over a set of strings.
  bool unordered = false;
};

class Backlog {
 public:
  static Backlog& of(const Mesh& mesh);

  void add(Readings readings);
  /// Whether the comparison of that name should wait for the device. The first ones do, so that a mistake in
  /// a program shows where it is made.
  bool waitsFor(const std::string& series, bool restart);
  /// Once a difference has been found, the next calls may be mistaken too.
  void waitAgain();
  /// For something that gathers readings over a longer time. It is called once, before the next finish.
  void flushBeforeFinishing(const void* key, std::function<void()> flush);

  /// fromAllRanks, which also raises on all ranks if something in the backlog differs.
  std::vector<Shape> meet(Shape report);
  /// Waits for the device, and compares all that is left. The last `fresh` are of the present call.
  void finish(size_t fresh = 0);
  /// The same for each mesh, by all ranks of the job.
  static void finishAll();
  /// The same where ranks may come late or never. The last one to come sees what all others have left.
  static void finishAtExit();

 private:
  explicit Backlog(const Mesh& mesh) : mesh_(mesh) {}
  static std::vector<Backlog*> living();
  bool haveAllArrived();
  void awaitAll();
  std::vector<Shape> compare(Shape report, size_t count, size_t fresh);
  void leaveNotes();

  const Mesh& mesh_;
  std::recursive_mutex mutex_;
  std::deque<Readings> waiting_;
  /// So many have arrived on this rank, and on all ranks.
  size_t arrived_ = 0, agreed_ = 0;
  std::map<std::string, int> calls_;
  std::vector<std::pair<const void*, std::function<void()>>> flushes_;
  /// The first rank's number for the last meeting, which tells the notes at an exit from earlier ones.
  int64_t lastMeeting_ = 0, meetings_ = 0;
};

}  // namespace shardwright
