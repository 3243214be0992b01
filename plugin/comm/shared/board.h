// Ranks that take turns of writing to shared memory and reading what the others wrote.
//
// Each rank has two pages and a counter. In a round it fills one page, raises its counter, waits for the
// others' counters and reads their pages. The pages alternate, and a rank begins the round after the next
// only once all have ended this one, so one wait a round is enough.
#pragma once

#include <c10/util/FunctionRef.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shardwright::shared {

/// Whatever two ranks write lies this far apart, since processors fetch cache lines in pairs.
constexpr size_t kLineBytes = 128;
/// The longest that a wait sleeps before it looks whether it still makes sense.
constexpr std::chrono::milliseconds kNap(100);

/// Is handed each nap of a wait. It may throw, to end the wait.
using Sleeper = c10::function_ref<void(c10::function_ref<void()> nap)>;

/// A rank's sign of life, in shared memory.
struct alignas(kLineBytes) Presence {
  /// Before any other use, by one process.
  void prepare();
  /// The rank is present until the calling thread ends, however that happens, or until `leave`.
  void arrive();
  void leave() { left.store(true); }
  bool isGone();

  pthread_mutex_t held;
  std::atomic<bool> left;
  cpu_set_t cores;
};

class Board {
 public:
  static size_t bytesFor(int ranks, size_t pageBytes);
  Board(std::byte* memory, size_t pageBytes, Presence* presences, int rank, int ranks)
      : memory_(memory), pageBytes_(pageBytes), presences_(presences), rank_(rank), ranks_(ranks) {}

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t pageBytes() const { return pageBytes_; }

  /// The page that this rank fills for the coming round.
  std::byte* own() const { return page(rank_, round_ + 1); }
  /// A rank's page of the last round. What is written there, that rank can read after the coming round.
  std::byte* of(int rank) const { return page(rank, round_); }
  /// Shows this rank's page and waits for the others'. It throws if a rank has gone.
  void swap(Sleeper sleeper);

  /// Whether a wait keeps its core for a while before it sleeps.
  std::atomic<bool> spins = false;

 private:
  struct alignas(kLineBytes) Counter {
    std::atomic<uint32_t> round, sleepers;
  };

  Counter& counter(int rank) const { return reinterpret_cast<Counter*>(memory_)[rank]; }
  std::byte* page(int rank, uint32_t round) const {
    return memory_ + ranks_ * sizeof(Counter) + (2 * rank + round % 2) * pageBytes_;
  }
  void await(int rank, Sleeper sleeper) const;

  std::byte* memory_;
  size_t pageBytes_;
  Presence* presences_;
  int rank_, ranks_;
  uint32_t round_ = 0;
};

}  // namespace shardwright::shared
