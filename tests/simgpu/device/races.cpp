#include "tests/simgpu/device/races.h"

#include <set>

namespace simgpu {
namespace {

struct Use {
  Moment moment;
  const std::string* name;
  bool writes;
};

/// Each key starts a range that lasts until the next key.
using Ranges = std::map<uintptr_t, std::vector<Use>>;

Ranges& ranges() {
  static auto* const all = new Ranges{{0, {}}};
  return *all;
}

Ranges::iterator splitAt(uintptr_t address) {
  const auto before = std::prev(ranges().upper_bound(address));
  return before->first == address ? before
                                  : ranges().emplace_hint(std::next(before), address, before->second);
}

const std::string* interned(const std::string& name) {
  static auto* const names = new std::set<std::string>;
  return &*names->insert(name).first;
}

std::string describe(const Use& use) {
  return text(*use.name, use.writes ? " writes" : " reads", " on ", machine().nameOf(use.moment.lane));
}

}  // namespace

std::string noteAccess(const Access& access, const std::string& name, const Stream& stream) {
  const Use now{stream.latest, interned(name), access.writes};
  const auto begin = reinterpret_cast<uintptr_t>(access.address);
  const auto first = splitAt(begin), last = splitAt(begin + access.bytes);
  std::string race;
  for (auto range = first; range != last; ++range) {
    std::vector<Use>& uses = range->second;
    for (const Use& earlier : uses)
      if (race.empty() && (now.writes || earlier.writes) && !stream.clock.covers(earlier.moment))
        race =
            text("race: ", describe(now), " memory that ", describe(earlier), ", and no event orders them");
    std::erase_if(uses, [&](const Use& use) {
      return now.writes || (!use.writes && use.moment.lane == now.moment.lane);
    });
    uses.push_back(now);
  }
  if (now.writes) ranges().erase(std::next(first), last);
  return race;
}

void forgetAccesses(const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto first = splitAt(begin), last = splitAt(begin + bytes);
  first->second.clear();
  ranges().erase(std::next(first), last);
}

}  // namespace simgpu
