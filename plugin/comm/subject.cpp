#include "plugin/comm/subject.h"

#include <array>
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

void Provenance::restartInputs(const Mesh& mesh) {
  const std::lock_guard lock(serialsMutex);
  (*serials)[&mesh].inputs = {};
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
