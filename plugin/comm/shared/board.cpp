#include "plugin/comm/shared/board.h"

#include <c10/util/Exception.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace shardwright::shared {
namespace {

// Waking a sleeper takes tens of microseconds, and leaves its caches cold.
constexpr std::chrono::microseconds kLongestSpin(2000);
// After so many looks, each further one first offers the core to whoever else wants it.
constexpr int kQuickLooks = 2000;

}  // namespace

void Presence::prepare() {
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&held, &kind);
  pthread_mutexattr_destroy(&kind);
}

void Presence::arrive() {
  pthread_mutex_lock(&held);
  sched_getaffinity(0, sizeof cores, &cores);
}

bool Presence::isGone() {
  if (left.load()) return true;
  if (pthread_mutex_trylock(&held) == EBUSY) return false;
  leave();
  pthread_mutex_unlock(&held);
  return true;
}

size_t Board::bytesFor(int ranks, size_t pageBytes) { return ranks * (sizeof(Counter) + 2 * pageBytes); }

void Board::swap(Sleeper sleeper) {
  TORCH_CHECK(!presences_[rank_].left.load(), "an earlier collective of this group has failed");
  Counter& mine = counter(rank_);
  mine.round.store(++round_);
  if (mine.sleepers.load() > 0) syscall(SYS_futex, &mine.round, FUTEX_WAKE, INT_MAX);
  for (int step = 1; step < ranks_; ++step) await((rank_ + step) % ranks_, sleeper);
}

void Board::await(int rank, Sleeper sleeper) const {
  Counter& theirs = counter(rank);
  const auto hasCome = [&] { return theirs.round.load() != round_ - 1; };
  if (spins.load()) {
    for (int look = 0; look < kQuickLooks; ++look)
      if (hasCome()) return;
    for (const auto end = std::chrono::steady_clock::now() + kLongestSpin;
         !hasCome() && std::chrono::steady_clock::now() < end;)
      sched_yield();
  }
  while (!hasCome()) {
    sleeper([&] {
      const timespec nap{0, std::chrono::nanoseconds(kNap).count()};
      ++theirs.sleepers;
      syscall(SYS_futex, &theirs.round, FUTEX_WAIT, round_ - 1, &nap);
      --theirs.sleepers;
    });
    // A rank may end as soon as it has shown its page.
    TORCH_CHECK(hasCome() || !presences_[rank].isGone() || hasCome(), "member ", rank,
                " of the group has ended, or has given up");
  }
}

}  // namespace shardwright::shared
