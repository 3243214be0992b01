#include "plugin/comm/subject.h"

#include <array>
#include <atomic>
#include <map>
#include <mutex>

namespace shardwright {
namespace {

struct Serials {
  uint64_t parameters = 0;
  std::array<uint16_t, 4096> inputs{};
};

std::mutex serialsMutex;
auto* const serials = new std::map<const Mesh*, Serials>;
auto* const calls = new std::map<const Mesh*, std::atomic<uint64_t>>;

}  // namespace

Ticket::~Ticket() {
  const std::lock_guard lock(serialsMutex);
  if (!used && counter == number) --counter;
}

Provenance Provenance::ofParameter(const Mesh& mesh) {
  const std::lock_guard lock(serialsMutex);
  return {kOfModel + (*serials)[&mesh].parameters++};
}

Provenance Provenance::ofInput(const Mesh& mesh, uint64_t form) {
  const std::lock_guard lock(serialsMutex);
  auto& counts = (*serials)[&mesh].inputs;
  uint16_t& counter = counts[form % counts.size()];
  const std::shared_ptr<Ticket> ticket(new Ticket{counter, ++counter});
  return {.source = mixed(form, counter) % kOfModel, .ticket = ticket};
}

void Provenance::noteCall(const Mesh& mesh) {
  const std::lock_guard lock(serialsMutex);
  (*serials)[&mesh].inputs = {};
  ++(*calls)[&mesh];
}

uint64_t Provenance::callsOn(const Mesh& mesh) {
  thread_local std::pair<const Mesh*, const std::atomic<uint64_t>*> last;
  if (last.first != &mesh) {
    const std::lock_guard lock(serialsMutex);
    last = {&mesh, &(*calls)[&mesh]};
  }
  return last.second->load(std::memory_order_relaxed);
}

void Provenance::beginAnew(const Mesh& mesh) {
  call = callsOn(mesh);
  contents = 0;
}

uint64_t Provenance::particulars(const Mesh& mesh) const {
  return mixed(contents, call == 0 ? 0 : callsOn(mesh) - call);
}

void Provenance::restartParameters(const Mesh& mesh) {
  const std::lock_guard lock(serialsMutex);
  (*serials)[&mesh].parameters = 0;
}

void Provenance::restartAll() {
  const std::lock_guard lock(serialsMutex);
  for (auto& [mesh, own] : *serials) own = {};
}

}  // namespace shardwright
