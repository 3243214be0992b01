#include "plugin/comm/shared/channel.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <future>
#include <thread>

namespace shardwright::shared {
namespace {

// A page stays in the cache of the core that wrote it until the others have read it.
constexpr size_t kPageBytes = 256 << 10, kMeetingPageBytes = 4 << 10;
constexpr int kMostRanks = 256;
// How soon the channel's thread takes up a call for which it was not woken.
constexpr std::chrono::milliseconds kGlance(5), kDormantGlance(500);

size_t startOfCalls(int ranks) {
  return ranks * sizeof(Presence) + Board::bytesFor(ranks, kMeetingPageBytes);
}

}  // namespace

Channel::Channel(std::unique_ptr<Segment> segment, Hosts hosts)
    : segment_(std::move(segment)),
      hosts_(std::move(hosts)),
      meetings_(segment_->data() + hosts_.each * sizeof(Presence), kMeetingPageBytes, &presence(0),
                hosts_.place(), hosts_.each),
      calls_(segment_->data() + startOfCalls(hosts_.each), kPageBytes, &presence(0), hosts_.place(),
             hosts_.each) {}

std::shared_ptr<Channel> Channel::join(const Hosts& hosts, Gather gather, std::function<bool()> isWanted) {
  const int rank = hosts.place(), ranks = hosts.each;
  if (ranks > kMostRanks) return nullptr;
  const size_t bytes = startOfCalls(ranks) + Board::bytesFor(ranks, kPageBytes);
  std::unique_ptr<Segment> segment = rank == 0 ? Segment::create(bytes) : nullptr;
  for (int q = 0; segment && q < ranks; ++q) reinterpret_cast<Presence*>(segment->data())[q].prepare();
  const Segment::Address address =
      gather(segment ? segment->address() : Segment::Address())[hosts.rank - rank];
  if (address.token != 0 && rank > 0) segment = Segment::open(address, bytes);

  auto channel = segment ? std::make_shared<Channel>(std::move(segment), hosts) : nullptr;
  if (channel) {
    std::promise<void> arrival;
    const std::future<void> arrived = arrival.get_future();
    std::thread([channel, rank, isWanted = std::move(isWanted), arrival = std::move(arrival)]() mutable {
      channel->presence(rank).arrive();
      arrival.set_value();
      channel->serve(isWanted);
      channel->presence(rank).leave();
      pthread_mutex_unlock(&channel->presence(rank).held);
    }).detach();
    arrived.wait();
  }
  const std::vector<Segment::Address> opened = gather(channel ? address : Segment::Address());
  if (!channel) return nullptr;
  channel->segment_->seal();
  if (std::ranges::count(opened, 0, &Segment::Address::token) > 0) {
    channel->presence(rank).leave();
    return nullptr;
  }
  channel->meetings_.spins = channel->hasCoreEach();
  return channel;
}

// The job may have more ranks on this host than the group.
bool Channel::hasCoreEach() const {
  cpu_set_t cores{};
  for (int q = 0; q < calls_.ranks(); ++q) CPU_OR(&cores, &cores, &presence(q).cores);
  const char* const local = std::getenv("LOCAL_WORLD_SIZE");
  return CPU_COUNT(&cores) >=
         std::max<int64_t>(calls_.ranks(), local != nullptr ? std::strtol(local, nullptr, 10) : 0);
}

void Channel::run(Call call, Sleeper sleeper) {
  Lock lock(mutex_);
  queue_.push_back(std::move(call));
  try {
    finish(lock, ++count_, sleeper);
  } catch (...) {
    // The channel's thread may be in this call, whose memory is the caller's.
    ended_.wait(lock, [&] { return !running_; });
    throw;
  }
}

uint64_t Channel::start(Call call, size_t bytes) {
  const Lock lock(mutex_);
  queue_.push_back(std::move(call));
  if (std::exchange(dormant_, false) || bytes > kPageBytes) started_.notify_one();
  return lastStarted_ = ++count_;
}

bool Channel::isDone(uint64_t number) {
  const Lock lock(mutex_);
  return done_ >= number || (failure_ && !running_);
}

void Channel::finish(uint64_t number, Sleeper sleeper) {
  Lock lock(mutex_);
  finish(lock, number, sleeper);
}

void Channel::finish(Lock& lock, uint64_t number, Sleeper sleeper) {
  while (done_ < number) {
    if (failure_) std::rethrow_exception(failure_);
    // This thread has nothing else to do with its core, whichever runs the call.
    calls_.spins = meetings_.spins.load();
    if (!running_) {
      runNext(lock, sleeper);
      continue;
    }
    try {
      sleeper([&] { ended_.wait_for(lock, kNap); });
    } catch (...) {
      giveUp(std::current_exception());
    }
  }
  calls_.spins = false;
}

void Channel::runNext(Lock& lock, Sleeper sleeper) {
  const Call call = std::move(queue_.front());
  queue_.pop_front();
  running_ = true;
  lock.unlock();
  std::exception_ptr failure;
  try {
    Rounds rounds(calls_, sleeper);
    AcrossHosts across(hosts_, rounds);
    spansHosts() ? call(across) : call(rounds);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  running_ = false;
  failure ? giveUp(failure) : static_cast<void>(++done_);
  ended_.notify_all();
}

// The ranks' counters no longer agree, so the others must not wait for this one.
void Channel::giveUp(const std::exception_ptr& failure) {
  if (!failure_) failure_ = failure;
  presence(calls_.rank()).leave();
}

void Channel::meet(Bytes rows, size_t ownBytes, Sleeper sleeper) {
  const Lock alone(meeting_);
  try {
    Rounds(meetings_, sleeper).meet(rows, ownBytes);
  } catch (...) {
    const Lock lock(mutex_);
    giveUp(std::current_exception());
    throw;
  }
}

void Channel::serve(const std::function<bool()>& isWanted) {
  const auto goesOn = [&] { return isWanted() && !presence(calls_.rank()).left.load(); };
  const auto sleeper = [&](c10::function_ref<void()> nap) {
    TORCH_CHECK(goesOn(), "its process group was destroyed");
    nap();
  };
  Lock lock(mutex_);
  for (uint64_t seen = 0; goesOn();) {
    dormant_ = std::exchange(seen, lastStarted_) == lastStarted_ && queue_.empty();
    started_.wait_for(lock, dormant_ ? kDormantGlance : kGlance);
    while (!queue_.empty() && !running_ && !failure_) runNext(lock, sleeper);
  }
}

}  // namespace shardwright::shared
