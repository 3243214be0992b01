#include "plugin/training/backlog.h"
#include <ATen/ops/empty.h>

#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/agree.h"
#include "plugin/comm/group.h"
#include "plugin/comm/streams.h"
#include "plugin/comm/subject.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/picture.h"
#include "plugin/training/samples.h"

namespace shardwright {
namespace {

constexpr int kWaitingCalls = 2;
constexpr size_t kMostFlushes = 64;
constexpr std::chrono::milliseconds kWaitForDevice(30000), kWaitAtExit(2000), kPollAtExit(2), kLingering(50);

std::mutex backlogsMutex;
auto* const backlogs = new std::map<std::string, std::unique_ptr<Backlog>>;

// A rank's account of one entry, for a closer look.
struct Detail {
  uint64_t group, form, exact;
  double first, second;
};

bool areAlike(const Detail& one, const Detail& other) {
  return one.exact == other.exact && !(std::abs(one.first - other.first) > kRoughShare) &&
         !(std::abs(one.second - other.second) > kRoughShare);
}

uint64_t hashOf(const Readings& readings) {
  uint64_t hash = 0;
  for (const Readings::Entry& entry : readings.entries) {
    const uint64_t own =
        entry.sample ? entry.sample->hash() : mixed(entry.exact, std::bit_cast<uint64_t>(entry.logSum));
    hash = readings.unordered ? hash + mixed(1, own) : mixed(hash, own);
  }
  return hash;
}

// The logarithm of the norm, and a projection as a share of the norm.
std::pair<double, double> outlineOf(const at::Tensor& values) {
  const at::Tensor sketch = sketchOf(values, false);
  const double norm = sketch.const_data_ptr<float>()[0], projection = sketch.const_data_ptr<float>()[1];
  return std::isnormal(norm) ? std::pair(std::log(norm), projection / norm) : std::pair(0.0, 0.0);
}

std::string detailsOf(const std::vector<Readings>& all) {
  const Aside aside;
  std::vector<Detail> details;
  for (size_t group = 0; group < all.size(); ++group) {
    for (const Readings::Entry& entry : all[group].entries) {
      Detail& own = details.emplace_back(Detail{group, all[group].form, entry.exact, entry.logSum, 0});
      if (!entry.sample) continue;
      const at::Tensor& values = entry.sample->values();
      if (entry.mayRound && values.is_floating_point() && values.numel() > 0) {
        std::tie(own.first, own.second) = outlineOf(values);
      } else {
        own.exact = entry.sample->hash();
      }
    }
  }
  return {reinterpret_cast<const char*>(details.data()), details.size() * sizeof(Detail)};
}

// The group and the entry in which two neighbours along that axis first differ.
std::optional<std::pair<size_t, size_t>> firstUnlike(const std::vector<Readings>& all, int axis,
                                                     const std::string& one, const std::string& other) {
  std::array<std::map<uint64_t, std::vector<Detail>>, 2> sides;
  for (size_t side = 0; side < 2; ++side) {
    const std::string& bytes = side == 0 ? one : other;
    for (size_t at = 0; at + sizeof(Detail) <= bytes.size(); at += sizeof(Detail)) {
      Detail detail{};
      std::memcpy(&detail, &bytes[at], sizeof detail);
      sides[side][detail.group].push_back(detail);
    }
  }
  for (const auto& [group, mine] : sides[0]) {
    std::vector<Detail>& theirs = sides[1][group];
    if (group >= all.size() || (all[group].axes >> axis & 1) == 0 || mine.size() != theirs.size() ||
        mine[0].form != theirs[0].form)
      continue;
    for (size_t k = 0; k < mine.size(); ++k) {
      const auto first = theirs.begin() + static_cast<int64_t>(k);
      const auto end = all[group].unordered ? theirs.end() : first + 1;
      const auto twin =
          std::find_if(first, end, [&](const Detail& other) { return areAlike(mine[k], other); });
      if (twin == end) return std::pair(group, k);
      std::iter_swap(first, twin);
    }
  }
  return std::nullopt;
}

[[noreturn]] void refuseUnlike(const Readings& readings, size_t entry, const std::string& ranks,
                               bool isFresh) {
  constexpr const char* kRemedy =
      "The ranks compute one result together, so give them the same data, attributes and settings. If each "
      "has its own batch, pass inputs= to sw.parallelize.";
  const char* op = entry < readings.entries.size() ? readings.entries[entry].op : "an operator";
  refuse(readings.before, readings.after.empty() ? "" : op, readings.after,
         isFresh ? " differs" : " differed", " between ranks ", ranks,
         isFresh ? ". " : " in a recent call, so the model may have learnt from a mixture. ",
         readings.remedy.empty() ? kRemedy : readings.remedy.c_str());
}

}  // namespace

HostSample::HostSample(const at::Tensor& tensor) {
  const Aside aside;
  if (tensor.is_cpu()) {
    values_ = tensor.clone(at::MemoryFormat::Contiguous);
    return;
  }
  values_ =
      at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true)).copy_(tensor, true);
  const c10::Stream stream = *streams::current(tensor.device());
  arrival_.emplace(stream.device_type()).record(stream);
}

void HostSample::await() const {
  if (!hasArrived()) arrival_->synchronize();
}

uint64_t HostSample::hash() const {
  const Aside aside;
  if (!hash_) hash_ = checksum(values_);
  return *hash_;
}

Backlog& Backlog::of(const Mesh& mesh) {
  const std::lock_guard lock(backlogsMutex);
  std::unique_ptr<Backlog>& own = (*backlogs)[mesh.name];
  if (!own) own.reset(new Backlog(mesh));
  return *own;
}

std::vector<Backlog*> Backlog::living() {
  const std::lock_guard lock(backlogsMutex);
  std::vector<Backlog*> found;
  for (const auto& [name, own] : *backlogs)
    if (std::ranges::all_of(own->mesh_.axes, isAlive, &Axis::group)) found.push_back(own.get());
  return found;
}

void Backlog::add(Readings readings) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(readings));
}

bool Backlog::waitsFor(const std::string& series, bool restart) {
  const std::lock_guard lock(mutex_);
  int& calls = calls_[series];
  calls = std::min(restart ? 1 : calls + 1, kWaitingCalls + 1);
  return calls <= kWaitingCalls;
}

void Backlog::waitAgain() {
  const std::lock_guard lock(mutex_);
  calls_.clear();
}

void Backlog::flushBeforeFinishing(const void* key, std::function<void()> flush) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(flushes_, key, &decltype(flushes_)::value_type::first) == 0)
    flushes_.emplace_back(key, std::move(flush));
  if (flushes_.size() <= kMostFlushes) return;
  const std::function<void()> oldest = std::move(flushes_.front().second);
  flushes_.erase(flushes_.begin());
  oldest();
}

std::vector<Shape> Backlog::meet(Shape report) {
  const std::lock_guard lock(mutex_);
  const at::Device device(mesh_.axes[0].device);
  // A capture forbids asking an event, and would take in the one that freeing pinned memory records.
  if (streams::isCapturing(device)) return compare(std::move(report), 0, 0);
  device.is_cpu() ? awaitAll() : static_cast<void>(haveAllArrived());
  return compare(std::move(report), device.is_cpu() ? arrived_ : agreed_, 0);
}

bool Backlog::haveAllArrived() {
  const auto hasArrived = [](const Readings::Entry& entry) {
    return !entry.sample || entry.sample->hasArrived();
  };
  while (arrived_ < waiting_.size() && std::ranges::all_of(waiting_[arrived_].entries, hasArrived))
    ++arrived_;
  return arrived_ == waiting_.size();
}

void Backlog::awaitAll() {
  for (; arrived_ < waiting_.size(); ++arrived_)
    for (const Readings::Entry& entry : waiting_[arrived_].entries)
      if (entry.sample) entry.sample->await();
}

std::vector<Shape> Backlog::compare(Shape report, size_t count, size_t fresh) {
  static const int64_t launch = std::random_device()();
  const auto end = waiting_.begin() + static_cast<int64_t>(count);
  const std::vector<Readings> due(std::make_move_iterator(waiting_.begin()), std::make_move_iterator(end));
  waiting_.erase(waiting_.begin(), end);
  arrived_ -= count;
  agreed_ = 0;

  const size_t own = report.size();
  report.insert(report.end(), {launch + ++meetings_, static_cast<int64_t>(arrived_)});
  for (int a = 0; a < mesh_.rank(); ++a) {
    uint64_t hash = 0;
    for (const Readings& readings : due)
      if ((readings.axes >> a & 1) != 0 && !readings.entries.empty()) hash = mixed(hash, hashOf(readings));
    report.push_back(static_cast<int64_t>(hash));
  }
  std::vector<Shape> reports = fromAllRanks(report, mesh_);
  lastMeeting_ = reports[0][own];
  agreed_ = std::ranges::min(reports, {}, [&](const Shape& other) { return other[own + 1]; })[own + 1];

  const std::vector<Coordinates> ranks = mesh_.everywhere();
  std::vector<std::string> details;
  for (size_t r = 0; r < ranks.size(); ++r) {
    for (int a = 0; a < mesh_.rank(); ++a) {
      Coordinates first = ranks[r];
      first[a] = 0;
      const size_t twin = mesh_.position(first);
      if (reports[r][own + 2 + a] == reports[twin][own + 2 + a]) continue;
      const traffic::Diversion unlogged;
      if (details.empty()) details = textsOfAllRanks(detailsOf(due), mesh_);
      const auto found = firstUnlike(due, a, details[twin], details[r]);
      if (!found) continue;
      waiting_.clear();  // The calls since then would each raise again.
      waitAgain();
      arrived_ = agreed_ = 0;
      refuseUnlike(due[found->first], found->second,
                   text(rankText(mesh_, first), " and ", rankText(mesh_, ranks[r])),
                   found->first + fresh >= count);
    }
  }
  for (Shape& other : reports) other.resize(own);
  return reports;
}

void Backlog::finish(size_t fresh) {
  const std::lock_guard lock(mutex_);
  if (streams::isCapturing(at::Device(mesh_.axes[0].device))) return;
  if (fresh == 0)
    for (const auto& [key, flush] : std::exchange(flushes_, {})) flush();
  if (waiting_.empty()) return;
  awaitAll();
  compare({}, arrived_, fresh);
}

void Backlog::finishAll() {
  for (Backlog* backlog : living()) backlog->finish();
}

// No collective would do, since one rank may have ended or be busy for long.
void Backlog::leaveNotes() {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, flush] : std::exchange(flushes_, {})) flush();
  // A stream may be stuck behind the collective of a rank that has died.
  for (const auto end = std::chrono::steady_clock::now() + kWaitForDevice; !haveAllArrived();
       std::this_thread::sleep_for(kPollAtExit))
    if (std::chrono::steady_clock::now() > end) return;
  const std::vector<Readings> due(waiting_.begin(), waiting_.end());
  waiting_.clear();
  arrived_ = agreed_ = 0;
  if (due.empty()) return;
  std::vector<Notes> keys(mesh_.rank());
  for (int a = 0; a < mesh_.rank(); ++a) {
    const Axis& axis = mesh_.axes[a];
    const auto group = c10d::resolve_process_group(axis.group);
    if (axis.size == 1 || isRehearsal(*group)) continue;
    for (int q = 0; q < axis.size; ++q)
      keys[a].push_back(text("shardwright/last/", lastMeeting_, mesh_.name, "/", q));
    group->getStore()->set(keys[a][axis.coordinate], detailsOf(due));
  }
  for (int a = 0; a < mesh_.rank(); ++a) {
    if (keys[a].empty()) continue;
    const auto group = c10d::resolve_process_group(mesh_.axes[a].group);
    Notes notes;
    try {
      awaitKeys(*group, keys[a], kWaitAtExit, kPollAtExit);
      for (const auto& bytes : group->getStore()->multiGet(keys[a]))
        notes.emplace_back(bytes.begin(), bytes.end());
    } catch (const std::exception&) {
      continue;
    }
    std::this_thread::sleep_for(kLingering);  // This rank may serve the store, which the others still read.
    const Shape members = membersOf(mesh_.axes[a]);
    for (size_t q = 1; q < notes.size(); ++q)
      if (const auto found = firstUnlike(due, a, notes[0], notes[q]))
        refuseUnlike(due[found->first], found->second, text(members[0], " and ", members[q]), false);
  }
}

void Backlog::finishAtExit() {
  for (Backlog* backlog : living()) {
    try {
      backlog->leaveNotes();
    } catch (const Refusal&) {
      throw;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the store or the device has gone
    }
  }
}

}  // namespace shardwright
