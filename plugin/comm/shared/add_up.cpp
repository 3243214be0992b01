#include "plugin/comm/shared/add_up.h"

#include <array>

#if defined(__x86_64__)
#define SHARDWRIGHT_FOR_EACH_PROCESSOR [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define SHARDWRIGHT_FOR_EACH_PROCESSOR
#endif

namespace shardwright::shared {
namespace {

// Loops of a fixed length are the ones that every compiler vectorizes.
template <class Element, class Wide, size_t kCount>
[[gnu::always_inline]] inline void addBlock(std::byte* sum, std::span<const std::byte* const> terms,
                                            size_t first) {
  const auto term = [&](size_t k) { return reinterpret_cast<const Element*>(terms[k]) + first; };
  std::array<Wide, kCount> block;
  const Element* next = term(0);
  for (size_t i = 0; i < kCount; ++i) block[i] = static_cast<Wide>(next[i]);
  for (size_t k = 1; k < terms.size(); ++k) {
    next = term(k);
    for (size_t i = 0; i < kCount; ++i) block[i] += static_cast<Wide>(next[i]);
  }
  Element* const result = reinterpret_cast<Element*>(sum) + first;
  for (size_t i = 0; i < kCount; ++i) result[i] = static_cast<Element>(block[i]);
}

template <class Element, class Wide = Element>
[[gnu::always_inline]] inline void addAll(std::byte* sum, std::span<const std::byte* const> terms,
                                          size_t bytes) {
  constexpr size_t kBlock = 128;
  const size_t count = bytes / sizeof(Element);
  size_t done = 0;
  for (; done + kBlock <= count; done += kBlock) addBlock<Element, Wide, kBlock>(sum, terms, done);
  for (; done < count; ++done) addBlock<Element, Wide, 1>(sum, terms, done);
}

SHARDWRIGHT_FOR_EACH_PROCESSOR bool addIfKnown(std::byte* sum, std::span<const std::byte* const> terms,
                                               size_t bytes, c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat:
      addAll<float>(sum, terms, bytes);
      return true;
    case c10::kDouble:
      addAll<double>(sum, terms, bytes);
      return true;
    case c10::kBFloat16:
      addAll<c10::BFloat16, float>(sum, terms, bytes);
      return true;
    case c10::kHalf:
      addAll<c10::Half, float>(sum, terms, bytes);
      return true;
    case c10::kInt:
      addAll<uint32_t>(sum, terms, bytes);
      return true;
    case c10::kLong:
      addAll<uint64_t>(sum, terms, bytes);
      return true;
    default:
      return false;
  }
}

}  // namespace

bool canAddUp(c10::ScalarType dtype) { return addIfKnown(nullptr, {}, 0, dtype); }

void addUp(std::byte* sum, std::span<const std::byte* const> terms, size_t bytes, c10::ScalarType dtype) {
  TORCH_CHECK(addIfKnown(sum, terms, bytes, dtype), "shared memory cannot sum ", dtype);
}

}  // namespace shardwright::shared
