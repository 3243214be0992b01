#include "plugin/comm/watch.h"

#include <unistd.h>

#include <iostream>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/torch_internals.h"

namespace shardwright::watch {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using PlacePtr = std::shared_ptr<Place>;

constexpr const char* kVerdictKey = "shardwright/verdict";
constexpr const char* kEndedKey = "shardwright/ended";
constexpr Seconds kTick(0.25), kFirstNotice(60);
// A rank asks its neighbours after a second of standing still, and a second more for each so many ranks, as
// all share one store. The longer it stands, the more seldom it asks.
constexpr double kRanksPerSecond = 64, kLongestPause = 5;
constexpr size_t kMaxErrorText = 200;

// Never destroyed, since the thread is never joined.
struct Books {
  std::mutex mutex;
  std::map<const c10d::ProcessGroup*, PlacePtr> places;
  std::map<Series, Tally> tallies;
  std::vector<c10d::Work*> waits;
  int64_t calls = 0, ranks = 1;
  std::string error;
  std::thread::id program;
  pid_t process = 0;
  std::atomic<bool> ended = false;
  /// Held while the thread uses a store, and from the exit on.
  std::timed_mutex asking;
}& books = *new Books;

std::string standingKey(int coordinate) { return text("shardwright/standing/", coordinate); }

c10::intrusive_ptr<c10d::Store> storeOf(const Place& place) {
  const auto group = place.group.lock();
  return group ? group->getStore() : nullptr;
}

std::optional<std::string> noteIn(c10d::Store& store, const std::string& key) {
  if (!store.check({key})) return std::nullopt;
  const std::vector<uint8_t> bytes = store.get(key);
  return std::string(bytes.begin(), bytes.end());
}

std::vector<PlacePtr> openPlaces() {
  const std::lock_guard lock(books.mutex);
  std::vector<PlacePtr> places;
  for (const auto& [group, place] : books.places)
    if (place && place->verdict.empty() && !place->group.expired()) places.push_back(place);
  return places;
}

// A message may be sent before a meeting and received after it, so those count from the first.
void setOrigins(Place& place) {
  for (const auto& [series, tally] : books.tallies)
    if (series.first < 0 || place.meetings <= 1) place.origins[series] = tally.count;
  place.origins.erase({place.name});
}

bool isProgramsThread() { return std::this_thread::get_id() == books.program || internals::isInGraphTask(); }

Tally& counted(const Series& series) {
  Tally& tally = books.tallies[series];
  ++books.calls;
  ++tally.count;
  tally.ordered = isProgramsThread();
  return tally;
}

std::string withError(const std::string& step) {
  return books.error.empty() ? step : text(step, ", after an operator had raised \"", books.error, "\"");
}

Standing standingAt(const Place& place) {
  const std::lock_guard lock(books.mutex);
  Standing standing{Clock::now().time_since_epoch().count(), place.rank, place.meetings, books.tallies};
  for (auto& [series, tally] : standing.tallies) {
    if (const auto origin = place.origins.find(series); origin != place.origins.end())
      tally.count -= origin->second;
    tally.last = withError(tally.last);
  }
  return standing;
}

// The error, if a rank has ended before a collective that this one has begun.
std::optional<std::string> leftBehind(const Place& place, c10d::Store& store) {
  const std::optional<std::string> note = noteIn(store, kEndedKey);
  if (!note) return std::nullopt;
  const Standing mine = standingAt(place), theirs = Standing::read(*note);
  const Tally own = mine.of({place.name});
  if (mine.meetings != theirs.meetings || own.count <= theirs.of({place.name}).count) return std::nullopt;
  return differentPaths(text("\n  rank ", mine.rank, ": ", own.last, "\n  rank ", theirs.rank,
                             ": has ended, after ", theirs.of({place.name}).last));
}

std::optional<std::string> verdictIn(const Place& place, c10d::Store& store) {
  const std::optional<std::string> declared = noteIn(store, kVerdictKey);
  return declared ? declared : leftBehind(place, store);
}

// One spell in which this rank begins no call.
class Standstill {
 public:
  void ask(const Place& place, Seconds lasted) {
    const auto store = storeOf(place);
    if (!store) return;
    if (const auto verdict = verdictIn(place, *store)) return announce(*verdict);
    const Standing mine = standingAt(place);
    store->set(standingKey(place.coordinate), mine.text());
    for (const int peer :
         {(place.coordinate + 1) % place.size, (place.coordinate + place.size - 1) % place.size}) {
      const Standing theirs = Standing::read(noteIn(*store, standingKey(peer)).value_or(""));
      const auto [seen, isFirst] = beats_.try_emplace({place.name, peer}, theirs.beat);
      const bool fresh = !isFirst && std::exchange(seen->second, theirs.beat) != theirs.beat;
      const auto shares = [&](const Series& series) {
        if (series.first >= 0)
          return series ==
                 Series{place.name, std::min(peer, place.coordinate), std::max(peer, place.coordinate)};
        const auto next = theirs.tallies.lower_bound({series.group, Series::kProgram, Series::kProgram});
        const bool known = next != theirs.tallies.end() && next->first.group == series.group;
        return series.group == place.name || (known && isAlive(series.group));
      };
      if (const auto steps = fresh ? conflict(mine, theirs, place.name, shares) : std::nullopt)
        return announce(differentPaths(
            text("\n  rank ", mine.rank, ": ", steps->first, "\n  rank ", theirs.rank, ": ", steps->second)));
      if (const auto step = fresh && lasted >= notice_ ? leadOf(mine, theirs, shares) : std::nullopt) {
        std::cerr << text("[shardwright] rank ", mine.rank, " has waited ", std::lround(lasted.count()),
                          " s in ", *step, ", to which rank ", theirs.rank, " has not come.\n");
        notice_ = 2 * lasted;
      }
    }
  }

 private:
  // The program may be waiting where no error can reach it.
  static void announce(const std::string& verdict) {
    if (!declare(verdict)) std::cerr << verdict + "\n";
  }

  std::map<std::pair<std::string, int>, int64_t> beats_;
  Seconds notice_ = kFirstNotice;
};

void keepWatch() {
  Standstill standstill;
  Clock::time_point since;
  Seconds due(0);
  for (int64_t calls = -1;; std::this_thread::sleep_for(kTick)) {
    std::unique_lock lock(books.mutex);
    const Seconds pause(1 + static_cast<double>(books.ranks) / kRanksPerSecond);
    if (std::exchange(calls, books.calls) != books.calls) {
      standstill = {};
      since = Clock::now();
      due = pause;
    }
    lock.unlock();
    const Seconds lasted = Clock::now() - since;
    if (lasted < due) continue;
    due = lasted + std::clamp(lasted / 4, pause / 2, kLongestPause * pause);
    const std::lock_guard asking(books.asking);
    try {
      for (const PlacePtr& place : openPlaces()) standstill.ask(*place, lasted);
    } catch (const std::exception&) {
      due = Seconds::max();  // The store has gone with the rank that served it.
    }
  }
}

void beginWatch() {
  if (books.process == 0) {
    countProgramCalls();
    std::atexit([] {
      if (books.process == getpid()) std::ignore = books.asking.try_lock_for(std::chrono::seconds(1));
    });
  }
  books.process = getpid();
  books.program = std::this_thread::get_id();
  std::thread(keepWatch).detach();
}

}  // namespace

PlacePtr placeOn(const Axis& axis) {
  if (axis.size == 1 || isVirtual(axis)) return nullptr;
  const auto group = c10d::resolve_process_group(axis.group);
  {
    const std::lock_guard lock(books.mutex);
    // A place's weak pointer keeps the group's address from being used again.
    if (const auto found = books.places.find(group.get()); found != books.places.end()) return found->second;
  }
  if (isRehearsal(*group)) return nullptr;
  auto place = std::make_shared<Place>(group);
  const std::vector<int64_t> members = membersOf(axis);
  place->name = axis.group;
  place->coordinate = axis.coordinate;
  place->size = axis.size;
  place->rank = members[axis.coordinate];
  try {
    // A store that has a key which nobody sets only pretends that there are other ranks.
    if (group->getStore()->check({"shardwright/unset"})) return nullptr;
    // A launch that is restarted may keep its store.
    for (const char* key : {kVerdictKey, kEndedKey}) group->getStore()->deleteKey(key);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a program's own store may not delete
  }

  const std::lock_guard lock(books.mutex);
  std::erase_if(books.places, [](const auto& entry) { return entry.second->group.expired(); });
  books.tallies.erase({axis.group});
  books.ranks = std::max(books.ranks, std::ranges::max(members) + 1);
  setOrigins(*place);
  if (books.process != getpid()) beginWatch();
  return books.places.try_emplace(group.get(), place).first->second;
}

int64_t noteTurn(Place& place, const Axis& axis, std::string_view kind, bool meets) {
  raiseIfParted(place);
  const std::string_view cause = traffic::currentCause();
  const std::lock_guard lock(books.mutex);
  if (axis.backend.onStreams && !place.onStreams) place.onStreams = axis;
  Tally& tally = counted({place.name});
  tally.meets = meets;
  if (meets) tally.met = tally.count;
  tally.last = kind;
  if (!axis.name.empty()) tally.last.append(" over ").append(axis.name);
  if (!cause.empty()) tally.last.append(" for ").append(cause);
  return tally.count;
}

void noteAgreement(Place& place) {
  const std::lock_guard lock(books.mutex);
  books.tallies[{place.name}].meets = false;
  books.error.clear();
  ++place.meetings;
  setOrigins(place);
}

void noteMessage(const Axis& axis, int peer) {
  if (const PlacePtr place = placeOn(axis)) raiseIfParted(*place);
  const std::lock_guard lock(books.mutex);
  counted({axis.group, std::min(peer, axis.coordinate), std::max(peer, axis.coordinate)}).last =
      "a message of the pipeline";
}

std::optional<Axis> axisOnStreams(const c10d::ProcessGroup& group) {
  const std::lock_guard lock(books.mutex);
  const auto found = books.places.find(&group);
  return found != books.places.end() && isProgramsThread() ? found->second->onStreams : std::nullopt;
}

void noteExit() {
  if (books.process != getpid() || books.ended.exchange(true)) return;
  for (const PlacePtr& place : openPlaces()) {
    try {
      // A rank that never met the others may have no store left to tell.
      if (const auto store = place->meetings > 0 ? storeOf(*place) : nullptr)
        store->set(kEndedKey, standingAt(*place).text());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the store has gone with another rank
    }
  }
}

void noteProgramCall(const std::string& group, const std::string& call) {
  const std::lock_guard lock(books.mutex);
  if (isProgramsThread())
    counted({group, Series::kProgram, Series::kProgram}).last.assign("the program's own ").append(call);
}

void noteError(std::string_view message) {
  const std::lock_guard lock(books.mutex);
  books.error = message.substr(0, std::min(message.find('\n'), kMaxErrorText));
}

std::string lastStep(const Place& place) {
  const std::lock_guard lock(books.mutex);
  return withError(books.tallies[{place.name}].last);
}

std::string differentPaths(const std::string& lines) {
  return text("[shardwright] the ranks took different paths:", lines,
              "\nEvery rank must take part in each call of the model, each read of a split tensor and each "
              "save. Do those outside any branch on the rank, give all ranks equally many batches, and skip "
              "a batch on all ranks or on none.");
}

bool declare(const std::string& verdict) {
  const std::vector<PlacePtr> places = openPlaces();
  // The others are told first, since this process may end as soon as it has raised.
  for (const PlacePtr& place : places) {
    try {
      if (const auto store = storeOf(*place)) store->set(kVerdictKey, verdict);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its ranks then find a closed store
    }
  }
  const std::lock_guard lock(books.mutex);
  for (const PlacePtr& place : places) place->verdict = verdict;
  for (c10d::Work* work : books.waits)
    if (work != nullptr) work->abort();
  return places.empty() || !books.waits.empty();
}

bool spansJob(const Place& place) {
  const std::lock_guard lock(books.mutex);
  return place.size == books.ranks;
}

void raiseIfParted(Place& place) {
  std::unique_lock lock(books.mutex);
  if (place.verdict.empty()) return;
  const std::string verdict = place.verdict;
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> stuck;
  for (const auto& [address, other] : books.places)
    if (!other->verdict.empty() && std::exchange(other->onStreams, std::nullopt))
      stuck.push_back(other->group.lock());
  lock.unlock();
  // A collective without a partner would hold up its stream, and with that the end of the process.
  for (const auto& group : stuck)
    for (const at::Device device : group ? group->getDeviceTypes() : std::vector<at::Device>())
      if (!device.is_cpu()) group->getBackend(device.type())->abort();
  throw Refusal(verdict);
}

void raiseIfDeclared(const Axis& axis) {
  PlacePtr place;
  try {
    place = placeOn(axis);
    for (const PlacePtr& other : openPlaces())
      if (const auto store = storeOf(*other))
        if (const auto verdict = verdictIn(*other, *store)) declare(*verdict);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has an error of its own
  }
  if (place) raiseIfParted(*place);
}

Waiting::Waiting(const c10d::ProcessGroup& group, c10d::Work* work) : work_(work) {
  std::unique_lock lock(books.mutex);
  if (const auto found = books.places.find(&group); found != books.places.end()) place_ = found->second;
  if (!place_ || place_->verdict.empty()) {
    books.waits.push_back(work);
    return;
  }
  lock.unlock();
  raiseIfParted();
}

Waiting::~Waiting() {
  const std::lock_guard lock(books.mutex);
  books.waits.erase(std::ranges::find(books.waits, work_));
}

void Waiting::raiseIfParted() const {
  if (place_) watch::raiseIfParted(*place_);
}

}  // namespace shardwright::watch
