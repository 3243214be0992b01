#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwright {

constexpr int64_t floorDiv(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
constexpr int64_t ceilDiv(int64_t a, int64_t b) { return -floorDiv(-a, b); }
constexpr int64_t floorMod(int64_t a, int64_t b) { return a - floorDiv(a, b) * b; }

/// The indices from `begin` up to, but without, `end`.
struct Range {
  int64_t begin = 0, end = 0;
  int64_t size() const { return end > begin ? end - begin : 0; }
  bool operator==(const Range&) const = default;
};

/// Indices of one dim, as ascending ranges that neither touch nor overlap.
class IndexSet {
 public:
  IndexSet() = default;
  explicit IndexSet(Range range) { append(range); }
  /// The ranges may be empty, overlap and come in any order.
  explicit IndexSet(std::vector<Range> ranges);

  /// `range` must not begin before the last range does.
  void append(Range range);

  const std::vector<Range>& ranges() const { return ranges_; }
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Range hull() const { return empty() ? Range{} : Range{ranges_.front().begin, ranges_.back().end}; }
  int64_t countBelow(int64_t index) const;

  IndexSet operator&(const IndexSet& other) const;
  IndexSet operator|(const IndexSet& other) const;
  bool operator==(const IndexSet&) const = default;

  /// Where the members of `subset` stand in a tensor that holds this set in ascending order.
  IndexSet positionsOf(const IndexSet& subset) const;
  /// The inverse of positionsOf.
  IndexSet at(const IndexSet& positions) const;

 private:
  std::vector<Range> ranges_;
  int64_t size_ = 0;
};

/// One set of indices per dim: the part of a tensor that a rank has or needs.
using Box = std::vector<IndexSet>;

/// All of a tensor of these sizes.
Box wholeBox(std::span<const int64_t> sizes);
Box intersect(const Box& a, const Box& b);
int64_t volume(const Box& box);

}  // namespace shardwright
