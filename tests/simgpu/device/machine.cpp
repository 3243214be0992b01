#include "tests/simgpu/device/machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <utility>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/overlap.h"
#include "tests/simgpu/device/races.h"

namespace simgpu {

thread_local int currentDevice = 0;
static thread_local bool countingPaused = false;

int64_t setting(const char* variable, int64_t otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::strtoll(value, nullptr, 10) : otherwise;
}

std::string sharedFolder() {
  static const std::string folder = std::getenv("SIMGPU_FOLDER") ? std::getenv("SIMGPU_FOLDER") : ".";
  return folder;
}

const std::vector<int>& visibleDevices() {
  static const auto* const devices = [] {
    auto* found = new std::vector<int>;
    const int64_t all = setting("SIMGPU_GPUS", 2);
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int device = 0; chosen == nullptr && device < all; ++device) found->push_back(device);
    std::istringstream words(chosen != nullptr ? chosen : "");
    for (int device = 0; words >> device && 0 <= device && device < all; words.ignore())
      found->push_back(device);
    return found;
  }();
  return *devices;
}

bool Clock::covers(const Clock& other) const {
  for (size_t lane = 0; lane < other.ticks_.size(); ++lane)
    if (at(lane) < other.ticks_[lane]) return false;
  return true;
}

void Clock::join(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t lane = 0; lane < other.ticks_.size(); ++lane)
    ticks_[lane] = std::max(ticks_[lane], other.ticks_[lane]);
}

Moment Clock::advance(size_t lane) {
  ticks_.resize(std::max(ticks_.size(), lane + 1));
  return {lane, ++ticks_[lane]};
}

Machine& machine() {
  static auto* const one = new Machine;  // Never destroyed: static destructors call CUDA.
  return *one;
}

Stream& Machine::stream(cudaStream_t handle, int device) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *reinterpret_cast<Stream*>(handle);
  return defaultStreams.try_emplace(device, Stream{.device = device, .isDefault = true}).first->second;
}

std::string Machine::nameOf(size_t lane) const {
  const Stream& owner = *lanes[lane];
  return text(owner.isDefault ? "the default stream" : text("side stream ", lane), " of cuda:", owner.device);
}

Moment Machine::enqueue(Stream& stream) {
  if (stream.lane < 0) {
    stream.lane = static_cast<int>(lanes.size());
    lanes.push_back(&stream);
    useContext(stream.device);
  }
  stream.clock.join(host);
  return stream.latest = stream.clock.advance(stream.lane);
}

bool Machine::finished(const Clock& clock) const {
  return std::ranges::none_of(pending, [&](Moment moment) { return clock.covers(moment); });
}

Clock Machine::waitFor(Lock& lock, Clock clock) {
  if (!finished(clock)) {
    const auto entry = awaited.insert(awaited.end(), &clock);
    wakeCollectives();
    changed.wait(lock, [&] { return finished(clock); });
    awaited.erase(entry);
  }
  if (!failure.empty()) throw Error(cudaErrorLaunchFailure, std::exchange(failure, ""));
  return clock;
}

void Machine::synchronize(Lock& lock, const Clock& clock) { host.join(waitFor(lock, clock)); }

Clock Machine::everythingOn(int device) const {
  Clock all;
  for (const Stream* lane : lanes)
    if (lane->device == device) all.join(lane->clock);
  return all;
}

void Machine::launch(Lock& lock, Stream& stream, const std::string& name, std::span<const Access> accesses) {
  if (stream.capture != nullptr) stream.capture->requireValid();
  enqueue(stream);
  noteKernel(name, stream);
  waitFor(lock, stream.clock);
  touch(stream, name, accesses);
}

void Machine::touch(const Stream& stream, const std::string& name, std::span<const Access> accesses) {
  std::string race;
  for (const Access& access : accesses) {
    if (access.bytes == 0) continue;
    if (!isMapped(access.address, access.bytes))
      fail(cudaErrorIllegalAddress, text(name, " uses ", access.bytes, " bytes at ", access.address,
                                         ", which are neither device memory nor pinned"));
    if (stream.capture != nullptr) stream.capture->save(access);
    const std::string found = noteAccess(access, name, stream);
    if (race.empty()) race = found;
  }
  if (!race.empty()) fail(cudaErrorIllegalState, race);
}

void Machine::count(const std::string& counter, size_t amount) {
  if (!countingPaused) counters[counter] += static_cast<int64_t>(amount);
}

void fail(cudaError_t code, const std::string& fault) {
  report(fault);
  throw Error(code, "[simgpu] " + fault);
}

void launch(cudaStream_t stream, const std::string& name, std::span<const Access> accesses) {
  Lock lock(machine().mutex);
  machine().launch(lock, machine().stream(stream), name, accesses);
}

void touch(cudaStream_t stream, const std::string& name, std::span<const Access> accesses) {
  const Lock lock(machine().mutex);
  machine().touch(machine().stream(stream), name, accesses);
}

void count(const std::string& counter, size_t amount) {
  const Lock lock(machine().mutex);
  machine().count(counter, amount);
}

void report(const std::string& fault) {
  std::fprintf(stderr, "[simgpu] process %d: %s\n", getpid(), fault.c_str());
  std::ofstream(text(sharedFolder(), "/faults.", getpid()), std::ios::app) << fault << '\n';
}

}  // namespace simgpu

/// For work that the calling thread does only for the simulation's sake.
extern "C" void simgpuPauseCounting(bool paused) { simgpu::countingPaused = paused; }

/// One line for each counter: its name, a tab, and its value.
extern "C" const char* simgpuCounters() {
  thread_local std::string lines;
  const simgpu::Lock lock(simgpu::machine().mutex);
  lines.clear();
  for (const auto& [name, value] : simgpu::machine().counters) lines += simgpu::text(name, '\t', value, '\n');
  return lines.c_str();
}
