// How far a rank has come, and whether two ranks that have stopped can ever go on. It needs no torch.
#pragma once

#include <cstdint>
#include <iomanip>
#include <map>
#include <optional>
#include <sstream>
#include <string>

namespace shardwright::watch {

/// A series of calls in which some ranks all take part.
struct Series {
  static constexpr int kCollectives = -1, kProgram = -2;

  std::string group;
  /// For messages, the group's ranks between which they pass, the lower first. Otherwise both are
  /// kCollectives for ours, or kProgram for those that the program makes through torch.distributed.
  int first = kCollectives, second = kCollectives;

  auto operator<=>(const Series&) const = default;
};

struct Tally {
  /// Of the calls that the rank has begun.
  int64_t count = 0;
  /// The count at the last meeting of the hosts that it came to.
  int64_t met = 0;
  /// The last is a meeting of the hosts that has not ended.
  bool meets = false;
  /// They come from the program's own thread, and so have an order with those of other series.
  bool ordered = true;
  std::string last;
};

/// What a rank tells its neighbours in one group while it stands still.
struct Standing {
  /// It differs from the last, which shows that the rank is alive and not one of an earlier launch.
  int64_t beat = 0;
  int64_t rank = 0;
  /// The group's meetings that have ended well. The tallies of other series count from the last.
  int64_t meetings = 0;
  std::map<Series, Tally> tallies;

  Tally of(const Series& series) const {
    const auto found = tallies.find(series);
    return found == tallies.end() ? Tally() : found->second;
  }

  std::string text() const {
    std::ostringstream out;
    out << beat << ' ' << rank << ' ' << meetings;
    for (const auto& [series, tally] : tallies)
      out << ' ' << std::quoted(series.group) << ' ' << series.first << ' ' << series.second << ' '
          << tally.count << ' ' << tally.met << ' ' << tally.meets << ' ' << tally.ordered << ' '
          << std::quoted(tally.last);
    return out.str();
  }

  static Standing read(const std::string& text) {
    std::istringstream in(text);
    Standing result;
    in >> result.beat >> result.rank >> result.meetings;
    Series series;
    for (Tally tally; in >> std::quoted(series.group) >> series.first >> series.second >> tally.count >>
                      tally.met >> tally.meets >> tally.ordered >> std::quoted(tally.last);)
      result.tallies[series] = tally;
    return result;
  }
};

/// The last call of a series in which `one` is ahead of `other`, among those that `shares` accepts.
template <class Shares>
std::optional<std::string> leadOf(const Standing& one, const Standing& other, const Shares& shares) {
  for (const auto& [series, tally] : one.tallies)
    if (tally.ordered && tally.count > other.of(series).count && shares(series)) return tally.last;
  return std::nullopt;
}

/// What each of two ranks of `group` is doing, if that proves that they have taken different paths. A rank
/// that is merely slow proves nothing, however long it takes.
template <class Shares>
std::optional<std::pair<std::string, std::string>> conflict(const Standing& mine, const Standing& theirs,
                                                            const std::string& group, const Shares& shares) {
  // One waits for the hosts to meet, where the other has started a collective without that.
  const Tally own = mine.of({group}), other = theirs.of({group});
  if (own.meets && other.count >= own.count && other.met < own.count) return std::pair(own.last, other.last);
  if (mine.meetings != theirs.meetings) return std::nullopt;
  // Each has begun a call that the other has still to come to.
  const auto myLead = leadOf(mine, theirs, shares), theirLead = leadOf(theirs, mine, shares);
  return myLead && theirLead ? std::optional(std::pair(*myLead, *theirLead)) : std::nullopt;
}

}  // namespace shardwright::watch
