#include "plugin/comm/notes.h"

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "plugin/comm/members.h"
#include "plugin/layout/error.h"
#include "plugin/layout/picture.h"

namespace shardwright {
namespace {

int64_t nextMeeting(const std::string& series) {
  static std::mutex mutex;
  static std::map<std::string, int64_t> meetings;
  const std::lock_guard lock(mutex);
  return meetings[series]++;
}

// A process is one rank. So where the store is in its own memory, it is rehearsing a job that has no others.
bool isPrivate(c10::intrusive_ptr<c10d::Store> store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get()))
    store = prefixed->getUnderlyingNonPrefixStore();
  return dynamic_cast<c10d::HashStore*>(store.get()) != nullptr;
}

}  // namespace

Absence::Absence(const Shape& absent, double waited)
    : std::runtime_error(text(absent.empty()       ? "another rank"
                              : absent.size() == 1 ? "rank "
                                                   : "ranks ",
                              absent.empty() ? "" : ranksText(absent), " did not within ", waited, " s")) {}

Notes swapNotes(const Axis& axis, const std::string& topic, const std::string& note,
                std::chrono::milliseconds limit) {
  const auto group = c10d::resolve_process_group(axis.group);
  const auto store = group->getStore();
  if (isPrivate(store)) return Notes(axis.size, note);
  const int64_t meeting = nextMeeting(text(axis.group, "/", topic));
  const auto key = [&](int64_t number, int coordinate) {
    return text("shardwright/", topic, "/", number, "/", coordinate);
  };
  Notes keys, notes;
  for (int q = 0; q < axis.size; ++q) keys.push_back(key(meeting, q));
  const auto timeout = std::min(limit, group->getDefaultBackend()->getBackendOptions()->timeout);
  try {
    store->set(keys[axis.coordinate], note);
    store->wait(keys, timeout);
    for (const auto& bytes : store->multiGet(keys)) notes.emplace_back(bytes.begin(), bytes.end());
    // Every rank has come to this meeting, so none still reads the last one's notes.
    if (meeting > 0) store->deleteKey(key(meeting - 1, axis.coordinate));
    return notes;
  } catch (const std::exception&) {
    const Shape members = membersOf(axis);
    Shape absent;
    try {
      for (int q = 0; q < axis.size; ++q)
        if (!store->check({keys[q]})) absent.push_back(members[q]);
    } catch (const std::exception&) {
      absent.clear();  // The store went with the rank that served it.
    }
    std::ranges::sort(absent);
    throw Absence(absent, static_cast<double>(timeout.count()) / 1000);
  }
}

}  // namespace shardwright
