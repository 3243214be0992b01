#include "tests/simgpu/device/collectives.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "tests/simgpu/device/shared.h"

namespace simgpu {
namespace {

using Time = std::chrono::steady_clock;

constexpr auto kLookEvery = std::chrono::milliseconds(250);
// How long all ranks must have been blocked on one another. Another thread might still have freed them.
constexpr auto kDeadlockAfter = std::chrono::seconds(2);

bool reduces(Kind kind) { return kind <= Kind::ReduceScatter; }
bool isCollective(Kind kind) { return kind <= Kind::AllToAll || kind == Kind::Split; }

Process& self() { return Process::numbered(getpid()); }

void ringAll(const Communicator& communicator) {
  for (int rank = 0; rank < communicator.size; ++rank)
    if (const int process = communicator.board.ranks[rank].process; process != 0 && process != getpid())
      Process::numbered(process).ring();
}

/// The first rank to find a fault reports it for all.
void failCommunicator(Communicator& communicator, const std::string& fault) {
  Board& board = communicator.board;
  if (board.failing.exchange(true)) return;
  report(fault);
  std::snprintf(board.failure, sizeof(board.failure), "[simgpu] %s", fault.c_str());
  board.failed = true;
  ringAll(communicator);
  self().ring();
}

class Launch {
 public:
  Launch(Communicator& communicator, std::vector<Call> calls, Clock after, Moment moment)
      : communicator(communicator), after(std::move(after)), moment(moment), calls_(std::move(calls)) {}

  /// Does all that can be done without waiting. Returns whether the launch has ended.
  bool advance() {
    awaitedRanks.clear();
    bool collectiveWaits = false;
    for (Call& call : calls_) {
      if (call.done || (isCollective(call.kind) && collectiveWaits)) continue;
      call.done = advance(call);
      collectiveWaits |= isCollective(call.kind) && !call.done;
    }
    return std::ranges::all_of(calls_, &Call::done);
  }

  std::string describe() const {
    std::string calls;
    for (const Call& call : calls_)
      if (!call.done) calls += text(calls.empty() ? "" : " and ", call.describe());
    return text("rank ", communicator.rank, " of communicator ", communicator.name, " waits in ", calls);
  }

  Communicator& communicator;
  const Clock after;
  const Moment moment;
  std::set<int> awaitedRanks;
  /// When it last got further. Zero until its stream has reached it.
  Time::time_point moved;

 private:
  Board::Rank& rankAt(int rank) const { return communicator.board.ranks[rank]; }

  bool have(bool arrived, int rank) {
    if (!arrived) awaitedRanks.insert(rank);
    return arrived;
  }

  template <class Arrived>
  bool haveAll(const Arrived& arrived) {
    bool all = true;
    for (int rank = 0; rank < communicator.size; ++rank) all &= have(arrived(rankAt(rank)), rank);
    return all;
  }

  void announce() {
    moved = Time::now();
    ringAll(communicator);
  }

  bool advance(Call& call) {
    const int me = communicator.rank;
    switch (call.kind) {
      case Kind::Join:
        return haveAll([](const Board::Rank& rank) { return rank.process != 0; });
      case Kind::ConnectTo:
        return have(rankAt(call.peer).receivesFrom[me], call.peer);
      case Kind::ConnectFrom:
        return have(rankAt(call.peer).sendsTo[me], call.peer);
      case Kind::Send:
        return send(call);
      case Kind::Recv:
        return receive(call);
      default:
        return collect(call);
    }
  }

  void post(const std::string& file, const Call& call) const {
    const size_t bytes = communicator.inputBytes(call);
    const char* data = static_cast<const char*>(hostAddress(call.input));
    const double factor = call.op == ncclAvg && !isInteger(call.type) ? 1.0 / communicator.size : call.factor;
    std::vector<char> scaled;
    if (factor != 1) {
      scaled.assign(data, data + bytes);
      multiply(scaled.data(), bytes / call.bytes() * call.count, call.type, factor);
      data = scaled.data();
    }
    writeShared(file, 0, static_cast<const Signature*>(&call), sizeof(Signature));
    writeShared(file, sizeof(Signature), data, bytes);
  }

  static Signature signatureIn(const std::string& file) {
    Signature signature{};
    readShared(file, 0, &signature, sizeof(signature));
    return signature;
  }

  [[noreturn]] void mismatch(const Call& call, int rank, const Signature& theirs) const {
    throw Error(
        cudaErrorLaunchFailure,
        text("mismatch in call ", call.number, " of communicator ", communicator.name, ": rank ",
             communicator.rank, " has ", call.describe(), ", but rank ", rank, " has ", theirs.describe()));
  }

  std::string messageFile(int from, int to, uint64_t number) const {
    return text(communicator.name, ".message.", from, '.', to, '.', number);
  }

  bool send(Call& call) {
    const int me = communicator.rank;
    if (!std::exchange(call.posted, true)) {
      call.number = rankAt(me).sent[call.peer];
      post(messageFile(me, call.peer, call.number), call);
      ++rankAt(me).sent[call.peer];
      announce();
    }
    return have(rankAt(call.peer).received[me] > call.number, call.peer);
  }

  bool receive(Call& call) {
    const int me = communicator.rank;
    // An earlier receive of this group comes first, even if the message has only just arrived.
    const bool behind = std::any_of(calls_.data(), &call, [&](const Call& earlier) {
      return !earlier.done && earlier.kind == Kind::Recv && earlier.peer == call.peer;
    });
    call.number = rankAt(me).received[call.peer];
    if (!have(!behind && rankAt(call.peer).sent[me] > call.number, call.peer)) return false;
    const std::string file = messageFile(call.peer, me, call.number);
    const Signature theirs = signatureIn(file);
    if (theirs.count != call.count || theirs.type != call.type) mismatch(call, call.peer, theirs);
    readShared(file, sizeof(Signature), hostAddress(call.output), call.bytes());
    removeShared(file);
    ++rankAt(me).received[call.peer];
    announce();
    if (call.peer == me) self().ring();
    return true;
  }

  // Two files in turn suffice: a rank that posts a collective has read the one before.
  std::string partFile(int rank, uint64_t number) const {
    return text(communicator.name, ".part.", rank, '.', number % 2);
  }

  bool collect(Call& call) {
    if (!std::exchange(call.posted, true)) {
      call.number = rankAt(communicator.rank).collectives;
      post(partFile(communicator.rank, call.number), call);
      ++rankAt(communicator.rank).collectives;
      announce();
    }
    if (!haveAll([&](const Board::Rank& rank) { return rank.collectives > call.number; })) return false;
    for (int rank = 0; rank < communicator.size; ++rank)
      if (const Signature theirs = signatureIn(partFile(rank, call.number)); theirs != call)
        mismatch(call, rank, theirs);
    if (communicator.outputBytes(call) != 0) deliver(call);
    return true;
  }

  void deliver(const Call& call) const {
    char* const output = static_cast<char*>(hostAddress(call.output));
    const size_t bytes = call.bytes();
    const bool takesOwnChunk =
        call.kind == Kind::ReduceScatter || call.kind == Kind::Scatter || call.kind == Kind::AllToAll;
    const auto read = [&](int rank, char* into) {
      readShared(partFile(rank, call.number),
                 sizeof(Signature) + (takesOwnChunk ? communicator.rank * bytes : 0), into, bytes);
    };
    if (call.kind == Kind::Broadcast || call.kind == Kind::Scatter) return read(call.peer, output);
    std::vector<char> part(reduces(call.kind) ? bytes : 0);
    read(0, output);
    for (int rank = 1; rank < communicator.size; ++rank) {
      read(rank, reduces(call.kind) ? part.data() : output + rank * bytes);
      if (reduces(call.kind)) reduceInto(output, part.data(), call);
    }
    if (call.op == ncclAvg && isInteger(call.type)) divide(output, call.count, call.type, communicator.size);
  }

  std::vector<Call> calls_;
};

/// Moves this process's launches on, in a thread of its own, and says when they never will.
class Engine {
 public:
  Engine() {
    std::thread([this] {
      for (Lock lock(machine().mutex);;) {
        Process& process = self();
        const uint32_t heard = process.bell;
        advanceAll();
        publish(heard);
        watch();
        lock.unlock();
        process.sleep(heard, kLookEvery);
        lock.lock();
      }
    }).detach();
  }

  void add(Communicator& communicator, std::vector<Call> calls, Stream& stream) {
    const Clock after = stream.clock;
    launches_.emplace_back(communicator, std::move(calls), after, machine().enqueue(stream));
    machine().pending.push_back(stream.latest);
  }

  // A launch comes after all that it depends on, so one pass is enough.
  void advanceAll() {
    launches_.remove_if([&](Launch& launch) { return ends(launch) && (retire(launch), true); });
  }

  void drop(const Communicator& communicator) {
    launches_.remove_if(
        [&](Launch& launch) { return &launch.communicator == &communicator && (retire(launch), true); });
  }

 private:
  static bool isActive(const Launch& launch) { return launch.moved != Time::time_point{}; }

  static bool ends(Launch& launch) {
    const Board& board = launch.communicator.board;
    if (board.failed) return machine().failure = board.failure, true;
    if (!machine().finished(launch.after)) return false;
    if (!isActive(launch)) launch.moved = Time::now();
    try {
      return launch.advance();
    } catch (const Error& error) {
      failCommunicator(launch.communicator, error.what());
      return false;
    }
  }

  static void retire(const Launch& launch) {
    machine().pending.remove_if(
        [&](Moment m) { return m.lane == launch.moment.lane && m.tick == launch.moment.tick; });
    machine().changed.notify_all();
  }

  void publish(uint32_t heard) const {
    Process& process = self();
    std::set<int> awaited;
    std::string calls;
    for (const Launch& launch : launches_) {
      if (!isActive(launch)) continue;
      for (const int rank : launch.awaitedRanks)
        awaited.insert(launch.communicator.board.ranks[rank].process);
      calls += text(calls.empty() ? "" : "; ", launch.describe());
    }
    // Nothing is known about a rank that has not joined yet.
    process.blocked =
        !awaited.contains(0) && awaited.size() < Process::kMaxAwaited &&
        std::ranges::any_of(machine().awaited, [](auto* clock) { return !machine().finished(*clock); });
    if (process.blocked) *std::ranges::copy(awaited, process.awaits).out = 0;
    std::snprintf(process.calls, sizeof(process.calls), "%s", calls.c_str());
    process.answered = heard;
  }

  /// If this process and all that it waits for are blocked: how often each of them has been rung.
  static std::map<int, uint32_t> standstill() {
    std::map<int, uint32_t> bells;
    for (std::vector<int> unseen{getpid()}; !unseen.empty();) {
      const int pid = unseen.back();
      unseen.pop_back();
      const Process& process = Process::numbered(pid);
      if (!process.blocked || process.answered != process.bell) return {};
      if (!bells.emplace(pid, process.answered).second) continue;
      for (const std::atomic<int>* other = process.awaits; *other != 0; ++other) unseen.push_back(*other);
    }
    return bells;
  }

  void lookForDeadlock() {
    const std::map<int, uint32_t> bells = standstill();
    if (bells.empty() || bells != lastBells_) stillSince_ = Time::now();
    lastBells_ = bells;
    if (Time::now() < stillSince_ + kDeadlockAfter) return;
    std::string calls;
    for (const auto& [pid, _] : bells) calls += text(calls.empty() ? "" : "; ", Process::numbered(pid).calls);
    for (const auto& [pid, _] : bells) {
      Process& process = Process::numbered(pid);
      std::snprintf(process.deadlock, sizeof(process.deadlock), "deadlock: %s", calls.c_str());
      process.deadlocked = true;
      process.ring();
    }
  }

  void watch() {
    lookForDeadlock();
    const bool deadlocked = self().deadlocked.exchange(false);
    for (Launch& launch : launches_) {
      if (!isActive(launch) || Time::now() < launch.moved + kLookEvery) continue;
      if (deadlocked) failCommunicator(launch.communicator, self().deadlock);
      if (const int gone = departedRank(launch); gone >= 0)
        failCommunicator(launch.communicator,
                         text("hang: ", launch.describe(), ", but rank ", gone, " has gone"));
      if (Time::now() > launch.moved + timeout_)
        failCommunicator(launch.communicator,
                         text("timeout: ", launch.describe(), " after ", timeout_.count(), " s"));
    }
  }

  static int departedRank(const Launch& launch) {
    for (const int rank : launch.awaitedRanks) {
      const Board::Rank& other = launch.communicator.board.ranks[rank];
      const bool gone = other.left || (other.process != 0 && !Process::isAlive(other.process));
      if (gone && self().answered == self().bell) return rank;  // or it may have answered before it went
    }
    return -1;
  }

  std::list<Launch> launches_;
  std::map<int, uint32_t> lastBells_;
  Time::time_point stillSince_;
  const std::chrono::seconds timeout_{setting("SIMGPU_TIMEOUT", 300)};
};

Engine& engine() {
  static auto* const one = new Engine;
  return *one;
}

}  // namespace

size_t Signature::bytes() const {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes[type];
}

std::string Signature::name() const {
  constexpr const char* kNames[] = {"all_reduce", "reduce",  "reduce_scatter", "broadcast",   "all_gather",
                                    "gather",     "scatter", "all_to_all",     "send",        "recv",
                                    "split",      "init",    "a first send",   "a first recv"};
  return kNames[static_cast<int>(kind)];
}

std::string Signature::describe() const {
  constexpr const char* kTypes[] = {"int8",    "uint8",   "int32",   "uint32",   "int64", "uint64",
                                    "float16", "float32", "float64", "bfloat16", "e4m3",  "e5m2"};
  constexpr const char* kOps[] = {"sum", "prod", "max", "min", "avg", "premul_sum"};
  if (kind == Kind::Split || kind == Kind::Join) return name();
  const bool sends = kind == Kind::Send || kind == Kind::ConnectTo;
  const bool rooted =
      kind == Kind::Reduce || kind == Kind::Broadcast || kind == Kind::Gather || kind == Kind::Scatter;
  const std::string other = !isCollective(kind) ? text(sends ? ", to " : ", from ", peer)
                            : rooted            ? text(", root ", peer)
                                                : "";
  return text(name(), '(', count, " x ", kTypes[type], reduces(kind) ? text(", ", kOps[op]) : "", other, ')');
}

Communicator::Communicator(std::string name, int size, int rank, int device)
    : name(std::move(name)),
      size(size),
      rank(rank),
      device(device),
      board(*static_cast<Board*>(mapShared(this->name, sizeof(Board)))) {}

size_t Communicator::inputBytes(const Signature& call) const {
  switch (call.kind) {
    case Kind::Recv:
      return 0;
    case Kind::Broadcast:
      return rank == call.peer ? call.bytes() : 0;
    case Kind::Scatter:
      return rank == call.peer ? size * call.bytes() : 0;
    case Kind::ReduceScatter:
    case Kind::AllToAll:
      return size * call.bytes();
    default:
      return call.bytes();
  }
}

size_t Communicator::outputBytes(const Signature& call) const {
  switch (call.kind) {
    case Kind::Send:
      return 0;
    case Kind::Reduce:
      return rank == call.peer ? call.bytes() : 0;
    case Kind::Gather:
      return rank == call.peer ? size * call.bytes() : 0;
    case Kind::AllGather:
    case Kind::AllToAll:
    case Kind::Split:
      return size * call.bytes();
    default:
      return call.bytes();
  }
}

void wakeCollectives() { self().ring(); }

void startCalls(Communicator& communicator, const std::vector<Call>& calls, Stream& stream) {
  stream.clock.join(communicator.clock);
  engine().add(communicator, calls, stream);
  communicator.clock = stream.clock;
  try {
    for (const Call& call : calls)
      machine().touch(stream, "NCCL's " + call.name(),
                      {{{call.input, communicator.inputBytes(call), false},
                        {call.output, communicator.outputBytes(call), true}}});
  } catch (const Error& race) {
    machine().failure = race.what();  // The other ranks still get their data.
  }
  engine().advanceAll();
  wakeCollectives();
}

void runOnHost(Lock& lock, Communicator& communicator, std::vector<Call> calls) {
  static auto* const streams = new std::map<std::pair<std::thread::id, int>, Stream>;
  Stream& stream = (*streams)[{std::this_thread::get_id(), communicator.device}];
  stream.device = communicator.device;
  if (isCollective(calls[0].kind)) stream.clock.join(communicator.clock);
  engine().add(communicator, std::move(calls), stream);
  ringAll(communicator);
  machine().waitFor(lock, stream.clock);
}

void leave(Communicator& communicator) {
  engine().drop(communicator);
  communicator.board.ranks[communicator.rank].left = true;
  ringAll(communicator);
  wakeCollectives();
}

}  // namespace simgpu
