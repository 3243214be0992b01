#include "plugin/comm/traffic.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

namespace shardwright::traffic {
namespace {

std::atomic<int> openLogs{0};
std::mutex logMutex;
std::vector<Event> events;
std::vector<Remark> remarks;
// The module that was running from each autograd sequence number on.
std::map<uint64_t, std::string> modules;
thread_local const char* currentOp = nullptr;
thread_local Diversion* diversion = nullptr;

std::string currentModule() {
  const auto node = torch::autograd::get_current_node();
  auto entry = node ? modules.upper_bound(node->sequence_nr()) : modules.end();
  return entry == modules.begin() ? "" : (--entry)->second;
}

}  // namespace

int64_t start() {
  const std::lock_guard lock(logMutex);
  ++openLogs;
  return std::ssize(events);
}

std::vector<Event> since(int64_t position) {
  const std::lock_guard lock(logMutex);
  return {events.begin() + std::clamp<int64_t>(position, 0, std::ssize(events)), events.end()};
}

void stop() {
  const std::lock_guard lock(logMutex);
  if (openLogs > 0) --openLogs;
  if (openLogs > 0) return;
  events.clear();
  remarks.clear();
  modules.clear();
}

void record(std::string_view kind, const std::string& axis, int64_t bytes) {
  if (diversion != nullptr) return diversion->events.push_back({std::string(kind), axis, bytes});
  if (openLogs == 0) return;
  const std::lock_guard lock(logMutex);
  events.push_back({std::string(kind), axis, bytes, currentCause(), currentModule()});
}

Diversion::Diversion() : outer_(std::exchange(diversion, this)) {}
Diversion::~Diversion() { diversion = outer_; }

void remark(const std::string& kind, const std::string& text) {
  if (openLogs == 0) return;
  const std::lock_guard lock(logMutex);
  remarks.push_back({kind, text, currentModule()});
}

int64_t countRemarks() {
  const std::lock_guard lock(logMutex);
  return std::ssize(remarks);
}

std::vector<Remark> remarksSince(int64_t position) {
  const std::lock_guard lock(logMutex);
  return {remarks.begin() + std::clamp<int64_t>(position, 0, std::ssize(remarks)), remarks.end()};
}

bool isLogging() { return openLogs > 0 || diversion != nullptr; }

const char* currentCause() { return currentOp != nullptr ? currentOp : ""; }

void enterModule(const std::string& name) {
  const std::lock_guard lock(logMutex);
  if (openLogs > 0) modules[at::sequence_number::peek()] = name;
}

Cause::Cause(const char* op) : outermost_(currentOp == nullptr) {
  if (outermost_) currentOp = op;
}

Cause::~Cause() {
  if (outermost_) currentOp = nullptr;
}

}  // namespace shardwright::traffic
