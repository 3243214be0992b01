// Noticing that ranks wait for each other in different places.
//
// Each rank counts the calls that it begins. Once it has begun none for a while, a thread of its own compares
// those counts with its neighbours', through the groups' stores. If they prove that the ranks have parted,
// that verdict spreads to all, ends their waits, and is raised by every later collective of those groups.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "plugin/comm/forecast.h"
#include "plugin/comm/tallies.h"
#include "plugin/layout/mesh.h"
#include "plugin/layout/thread_scope.h"

namespace shardwright::watch {

/// This rank in one process group.
struct Place {
  explicit Place(const c10::intrusive_ptr<c10d::ProcessGroup>& members) : group(members) {}

  /// These three belong to the thread that runs the group's collectives, and the rest to watch.cpp.
  Forecast forecast;
  const Transport* hosts = nullptr;
  uint64_t unawaitedCalls = 0;

  c10::weak_intrusive_ptr<c10d::ProcessGroup> group;
  std::string name, verdict;
  int coordinate = 0, size = 1;
  int64_t rank = 0;
  /// Set once a collective of ours has run on the group's streams.
  std::optional<Axis> onStreams;
  /// Ranks may begin to count at different points, so other series count from this group's last meeting.
  std::map<Series, int64_t> origins;
  int64_t meetings = 0;
};

/// Begins to watch the axis's group, if it has not. Null where no other process takes part.
std::shared_ptr<Place> placeOn(const Axis& axis);

/// Counts a collective or a meeting, and returns its number. Raises if the ranks have parted.
int64_t noteTurn(Place& place, const Axis& axis, std::string_view kind, bool meets);
/// The meeting has ended well.
void noteAgreement(Place& place);
/// Counts a message to or from that rank of the axis.
void noteMessage(const Axis& axis, int peer);
/// The group as an axis, if the program's thread is calling, and its collectives share streams with ours.
std::optional<Axis> axisOnStreams(const c10d::ProcessGroup& group);
/// Counts a collective that the program has called itself.
void noteProgramCall(const std::string& group, const std::string& call);
/// An operator has raised this, which may explain why this rank goes another way.
void noteError(std::string_view message);
/// Tells the others that this rank will begin no more calls.
void noteExit();
/// The last collective or meeting, in words.
std::string lastStep(const Place& place);

/// The error for ranks that do what these lines say.
std::string differentPaths(const std::string& lines);
/// Tells the ranks of all groups that they have parted. Returns whether this one knew, or is being woken.
bool declare(const std::string& verdict);
/// Whether the group has every rank that this one knows of.
bool spansJob(const Place& place);
void raiseIfParted(Place& place);
/// The same, after asking the stores. For when a rank has gone, which may have left a verdict.
void raiseIfDeclared(const Axis& axis);

/// While one exists, this thread waits for other ranks of the group. A verdict aborts `work`, if given.
class Waiting {
 public:
  explicit Waiting(const c10d::ProcessGroup& group, c10d::Work* work = nullptr);
  ~Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

  void raiseIfParted() const;

 private:
  std::shared_ptr<Place> place_;
  c10d::Work* work_;
};

/// In this scope, the thread's calls of c10d are not the program's.
using OwnCalls = ThreadScope<struct OwnCallsTag>;

/// From now on, the program's collectives are counted. In program_calls.cpp.
void countProgramCalls();

}  // namespace shardwright::watch
