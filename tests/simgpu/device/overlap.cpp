#include "tests/simgpu/device/overlap.h"

#include <algorithm>
#include <array>

namespace simgpu {
namespace {

struct Alone {
  Moment moment;
  size_t bytes;
};

struct History {
  std::map<size_t, Moment> latestProducts;
  std::vector<Alone> collectives;
};

History& history() {
  static auto* const one = new History;
  return *one;
}

bool isProduct(const std::string& name) {
  constexpr std::array kParts{"addmm", "bmm", "Matmul", "convolution", "attention"};
  return name == "mm" ||
         std::ranges::any_of(kParts, [&](const char* part) { return name.find(part) != name.npos; });
}

void countOverlap(size_t bytes) {
  machine().count("overlapped.launches");
  machine().count("overlapped.bytes", bytes);
}

}  // namespace

void noteKernel(const std::string& name, const Stream& stream) {
  if (!isProduct(name)) return;
  history().latestProducts[stream.latest.lane] = stream.latest;
  for (const Alone& collective : history().collectives)
    if (!stream.clock.covers(collective.moment)) countOverlap(collective.bytes);
  history().collectives.clear();
}

void noteCollective(size_t bytes, const Stream& stream) {
  const auto isBefore = [&](const auto& product) { return stream.clock.covers(product.second); };
  if (!std::ranges::all_of(history().latestProducts, isBefore)) return countOverlap(bytes);
  history().collectives.push_back({stream.latest, bytes});
}

}  // namespace simgpu
