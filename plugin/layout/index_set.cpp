#include "plugin/layout/index_set.h"

#include <algorithm>

namespace shardwright {

IndexSet::IndexSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  for (const Range& range : ranges) append(range);
}

void IndexSet::append(Range range) {
  if (range.size() == 0) return;
  if (ranges_.empty() || ranges_.back().end < range.begin) {
    ranges_.push_back(range);
    size_ += range.size();
  } else if (ranges_.back().end < range.end) {
    size_ += range.end - ranges_.back().end;
    ranges_.back().end = range.end;
  }
}

int64_t IndexSet::countBelow(int64_t index) const {
  int64_t count = 0;
  for (const Range& range : ranges_) count += Range{range.begin, std::min(range.end, index)}.size();
  return count;
}

IndexSet IndexSet::operator&(const IndexSet& other) const {
  IndexSet result;
  auto a = ranges_.begin(), b = other.ranges_.begin();
  while (a != ranges_.end() && b != other.ranges_.end()) {
    result.append({std::max(a->begin, b->begin), std::min(a->end, b->end)});
    ++(a->end < b->end ? a : b);
  }
  return result;
}

IndexSet IndexSet::operator|(const IndexSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return IndexSet(std::move(both));
}

IndexSet IndexSet::positionsOf(const IndexSet& subset) const {
  IndexSet result;
  auto home = ranges_.begin();
  int64_t before = 0;
  for (const Range& range : subset.ranges_) {
    while (home->end <= range.begin) before += (home++)->size();
    const int64_t first = before + range.begin - home->begin;
    result.append({first, first + range.size()});
  }
  return result;
}

IndexSet IndexSet::at(const IndexSet& positions) const {
  IndexSet result;
  auto home = ranges_.begin();
  int64_t before = 0;
  for (Range wanted : positions.ranges_) {
    while (wanted.size() > 0) {
      while (before + home->size() <= wanted.begin) before += (home++)->size();
      const int64_t first = home->begin + wanted.begin - before;
      const int64_t length = std::min(wanted.size(), home->end - first);
      result.append({first, first + length});
      wanted.begin += length;
    }
  }
  return result;
}

Box wholeBox(std::span<const int64_t> sizes) {
  Box box;
  for (const int64_t size : sizes) box.emplace_back(Range{0, size});
  return box;
}

Box intersect(const Box& a, const Box& b) {
  Box result(a.size());
  for (size_t d = 0; d < a.size(); ++d) result[d] = a[d] & b[d];
  return result;
}

int64_t volume(const Box& box) {
  int64_t product = 1;
  for (const IndexSet& set : box) product *= set.size();
  return product;
}

}  // namespace shardwright
