// The numbers that curand_uniform4 and curand_normal4 give to each thread of a grid.
#include <array>
#include <cmath>
#include <cstdint>

namespace {

using Words = std::array<uint32_t, 4>;

Words philoxWords(uint64_t seed, uint64_t position, uint32_t thread) {
  Words counter{static_cast<uint32_t>(position), static_cast<uint32_t>(position >> 32), thread, 0};
  std::array key{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  for (int round = 0; round < 10; ++round) {
    const uint64_t low = 0xD2511F53ULL * counter[0], high = 0xCD9E8D57ULL * counter[2];
    counter = {static_cast<uint32_t>(high >> 32) ^ counter[1] ^ key[0], static_cast<uint32_t>(high),
               static_cast<uint32_t>(low >> 32) ^ counter[3] ^ key[1], static_cast<uint32_t>(low)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return counter;
}

float scaled(uint32_t word, float unit) { return std::fma(static_cast<float>(word), unit, unit / 2); }

}  // namespace

/// Fills out[calls][threads][4].
extern "C" void simgpuDraw(uint64_t seed, uint64_t offset, uint32_t calls, uint32_t threads, bool normal,
                           float* out) {
  constexpr float kUnit = 0x1p-32F, kTurn = kUnit * 6.2831855F;
  for (uint32_t call = 0; call < calls; ++call) {
    for (uint32_t thread = 0; thread < threads; ++thread, out += 4) {
      const Words words = philoxWords(seed, offset / 4 + call, thread);
      for (int k = 0; k < 4; ++k) out[k] = scaled(words[k], kUnit);
      for (int k = 0; normal && k < 4; k += 2) {
        const float radius = std::sqrt(-2 * std::log(out[k])), angle = scaled(words[k + 1], kTurn);
        out[k] = radius * std::sin(angle);
        out[k + 1] = radius * std::cos(angle);
      }
    }
  }
}
