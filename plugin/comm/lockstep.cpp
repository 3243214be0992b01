#include "plugin/comm/lockstep.h"
#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/agree.h"
#include "plugin/comm/backends/transport.h"
#include "plugin/comm/check.h"
#include "plugin/comm/group.h"
#include "plugin/comm/in_flight.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/layout/error.h"

namespace shardwright::lockstep {
namespace {

// What a rank says before its numbers.
enum Heading : uint8_t { kTurn, kLabel, kSize, kHeadings };
constexpr int64_t kMaxWords = kHeadings + kMaxNumbers;

Forecast::Collective collectiveNow(std::string_view kind, int64_t bytes) {
  constexpr std::hash<std::string_view> kHash;
  const Subject* subject = Subject::current();
  const uint64_t purpose = subject != nullptr ? subject->label() : kHash(traffic::currentCause());
  return {mixed(mixed(purpose, kHash(kind)), isRecording() ? 1 : 0),
          static_cast<int64_t>(mixed(subject != nullptr ? subject->size() : 0, bytes))};
}

// Every rank's bytes, perhaps followed by zeros. Unlike a collective, this is safe whatever the others bring.
Notes swapBytes(const Axis& axis, watch::Place& place, const std::string& bytes) {
  if (!axis.backend.reachesHosts) return swapNotes(axis, "meeting", bytes);
  const Unrecorded onHosts;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  if (place.hosts == nullptr) place.hosts = &Transport::of(betweenHosts(axis));
  const at::Tensor rows = at::empty({axis.size, kMaxWords * 8}, at::kByte).zero_();
  auto* const first = static_cast<char*>(rows.mutable_data_ptr());
  std::ranges::copy(bytes, first + axis.coordinate * rows.stride(0));
  const watch::OwnCalls own;
  place.hosts->meet(*c10d::resolve_process_group(axis.group), rows, std::ssize(bytes));
  Notes notes;
  for (int q = 0; q < axis.size; ++q) notes.emplace_back(first + q * rows.stride(0), rows.stride(0));
  return notes;
}

int64_t wordOf(const std::string& note, size_t index) {
  int64_t word = 0;
  if (note.size() >= (index + 1) * sizeof word) std::memcpy(&word, &note[index * sizeof word], sizeof word);
  return word;
}

[[noreturn]] void refuseToPair(const Axis& axis, watch::Place& place, std::string_view kind, bool sameTurn) {
  const std::string own = watch::lastStep(place) + check::sourceLine();
  Notes steps;
  namingFailure(kind, axis, traffic::currentCause(),
                [&] { steps = swapBytes(axis, place, own.substr(0, kMaxWords * 8)); });
  for (std::string& step : steps) step.resize(std::min(step.find('\0'), step.size()));
  const bool alike = std::ranges::count(steps, steps[0]) == axis.size;
  const std::string verdict = watch::differentPaths(
      check::byRanks(axis, steps) + (alike ? "\n  but they came with different tensors" : ""));
  // The job can go on only if all its ranks raise here, and none has started anything: a rank that is ahead
  // has a collective without a partner, and a bucket has taken its gradients.
  if (!sameTurn || !watch::spansJob(place) || Deferral::isOpen() ||
      (Subject::current() != nullptr && Subject::current()->label() == kBucketLabel)) {
    watch::declare(verdict);
    watch::raiseIfParted(place);
  }
  place.forecast = {};
  Provenance::restartAll();
  throw Refusal(verdict);
}

Shape hold(const Axis& axis, watch::Place& place, std::string_view kind, const Forecast::Collective& next,
           const Shape& numbers) {
  Shape words{watch::noteTurn(place, axis, kind, true), static_cast<int64_t>(next.label), next.size};
  words.insert(words.end(), numbers.begin(), numbers.end());
  Notes notes;
  namingFailure(kind, axis, traffic::currentCause(), [&] {
    notes = swapBytes(axis, place, {reinterpret_cast<const char*>(words.data()), words.size() * 8});
  });
  const auto agreeOn = [&](Heading k) {
    return std::ranges::all_of(notes, [&](const std::string& note) { return wordOf(note, k) == words[k]; });
  };
  if (!agreeOn(kTurn) || !agreeOn(kLabel) || !agreeOn(kSize)) refuseToPair(axis, place, kind, agreeOn(kTurn));
  watch::noteAgreement(place);
  Shape all;
  all.reserve(notes.size() * numbers.size());
  for (const std::string& note : notes)
    for (size_t k = kHeadings; k < words.size(); ++k) all.push_back(wordOf(note, k));
  return all;
}

}  // namespace

void precede(const Axis& axis, std::string_view kind, int64_t bytes) {
  const auto place = watch::placeOn(axis);
  if (!place) return;
  Forecast::Collective next = collectiveNow(kind, bytes);
  if (axis.backend.onStreams) next.label += std::exchange(place->unawaitedCalls, 0);
  if (place->forecast.expects(next)) {
    watch::noteTurn(*place, axis, kind, false);
  } else {
    hold(axis, *place, kind, next, {});
  }
  place->forecast.learn(next);
}

void noteUnawaited(const Axis& axis) {
  if (const auto place = watch::placeOn(axis)) ++place->unawaitedCalls;
}

Shape meet(const Axis& axis, std::string_view kind, const Shape& numbers) {
  if (const auto place = watch::placeOn(axis))
    return hold(axis, *place, kind, collectiveNow(kind, -std::ssize(numbers)), numbers);
  Shape all;
  for (int q = 0; q < axis.size; ++q) all.insert(all.end(), numbers.begin(), numbers.end());
  return all;
}

void restart(const Mesh& mesh) {
  Provenance::noteCall(mesh);
  for (const Axis& axis : mesh.axes)
    if (const auto place = watch::placeOn(axis)) place->forecast.restart();
}

}  // namespace shardwright::lockstep
