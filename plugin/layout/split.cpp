#include "plugin/layout/split.h"

#include <algorithm>
#include <numeric>

namespace shardwright {
namespace {

void append(std::vector<Run>& runs, Run run) {
  if (run.length <= 0) return;
  if (!runs.empty() && runs.back().owner == run.owner) {
    runs.back().length += run.length;
  } else {
    runs.push_back(run);
  }
}

int64_t lengthOf(const std::vector<Run>& runs) {
  int64_t total = 0;
  for (const Run& run : runs) total += run.length;
  return total;
}

std::vector<Run> unroll(const std::vector<Run>& pattern, int64_t period, Range range) {
  std::vector<Run> runs;
  if (range.size() == 0) return runs;
  if (pattern.size() == 1) return {{range.size(), pattern[0].owner}};
  for (int64_t at = range.begin - range.begin % period; at < range.end;) {
    for (const Run& run : pattern) {
      append(runs, {std::min(at + run.length, range.end) - std::max(at, range.begin), run.owner});
      at += run.length;
    }
  }
  return runs;
}

// Whether the runs repeat after `shift` of them. The first and the last run may be cut short.
bool repeatsAfter(const std::vector<Run>& runs, size_t shift) {
  for (size_t i = 0; i + shift < runs.size(); ++i) {
    const Run &a = runs[i], &b = runs[i + shift];
    const bool first = i == 0, last = i + shift + 1 == runs.size();
    if (a.owner != b.owner || (a.length < b.length && !first) || (a.length > b.length && !last)) return false;
  }
  return true;
}

// The shortest period that fits twice into the runs, or else their whole length.
int64_t shortestPeriod(const std::vector<Run>& runs) {
  if (runs.size() == 1) return 1;
  const int64_t total = lengthOf(runs);
  int64_t period = 0;
  for (size_t shift = 1; shift + 1 < runs.size(); ++shift) {
    period += runs[shift].length;
    if (2 * period > total) break;
    if (repeatsAfter(runs, shift)) return period;
  }
  return total;
}

}  // namespace

Split::Split(int64_t size, const std::vector<Run>& pattern) : size_(size) {
  if (size == 0) return;
  const int64_t given = lengthOf(pattern);
  // Any shorter period shows within two of the given ones.
  const std::vector<Run> runs = unroll(pattern, given, {0, std::min(size, 2 * given)});
  period_ = shortestPeriod(runs);
  pattern_ = unroll(runs, lengthOf(runs), {0, period_});
}

Split Split::chunk(int64_t size, int parts) {
  std::vector<Run> runs;
  runs.reserve(parts);
  for (int owner = 0; owner < parts; ++owner) runs.push_back({ceilDiv(size, parts), owner});
  return {size, runs};
}

Split Split::concatenate(const std::vector<Split>& splits) {
  std::vector<Run> runs;
  for (const Split& split : splits)
    for (const Run& run : split.runs({0, split.size_})) append(runs, run);
  const int64_t size = lengthOf(runs);
  return {size, runs};
}

std::vector<Run> Split::runs(Range range) const { return unroll(pattern_, period_, range); }

IndexSet Split::owned(int owner) const {
  IndexSet set;
  int64_t at = 0;
  for (const Run& run : runs({0, size_})) {
    if (run.owner == owner) set.append({at, at + run.length});
    at += run.length;
  }
  return set;
}

int64_t Split::count(int owner) const {
  int64_t total = 0, at = 0;
  for (const Run& run : pattern_) {
    if (run.owner == owner)
      total += size_ / period_ * run.length + std::clamp<int64_t>(size_ % period_ - at, 0, run.length);
    at += run.length;
  }
  return total;
}

Split Split::slice(int64_t start, int64_t length, int64_t step) const {
  if (length == 0) return {};
  if (step == 1) return {length, runs({start, start + std::min(length, period_)})};
  return pulledBack(length, [=](int64_t i) { return start + i * step; });
}

Split Split::flipped() const {
  std::vector<Run> last = runs({size_ - period_, size_});
  std::reverse(last.begin(), last.end());
  return {size_, last};
}

Split Split::padded(int64_t before, int64_t after) const {
  std::vector<Run> all = size_ == 0 ? std::vector<Run>{{0, 0}} : runs({0, size_});
  all.front().length += before;
  all.back().length += after;
  return {size_ + before + after, all};
}

Split Split::scaled(int64_t inner) const {
  if (inner == 1) return *this;
  std::vector<Run> pattern = pattern_;
  for (Run& run : pattern) run.length *= inner;
  return {size_ * inner, pattern};
}

std::optional<Split> Split::coarsened(int64_t inner) const {
  if (inner == 1) return *this;
  if (pattern_.size() <= 1) return Split(size_ / inner, pattern_);
  std::vector<Run> pattern = pattern_;
  for (Run& run : pattern) {
    if (run.length % inner != 0) return std::nullopt;
    run.length /= inner;
  }
  return Split(size_ / inner, pattern);
}

Split Split::tiled(int64_t times) const {
  if (times == 1 || size_ == 0) return *this;
  return {size_ * times, size_ % period_ == 0 ? pattern_ : runs({0, size_})};
}

Split Split::pulledBack(int64_t size, const std::function<int64_t(int64_t)>& anchor) const {
  std::vector<Run> result = runs({0, size_});
  int64_t edge = 0, done = 0;
  for (Run& run : result) {
    edge += run.length;
    int64_t low = edge == size_ ? size : done;
    for (int64_t high = size; low < high;) {
      const int64_t middle = std::midpoint(low, high);
      if (anchor(middle) < edge) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    run.length = low - done;
    done = low;
  }
  return {size, result};
}

double Split::disagreement(const Split& other) const {
  if (size_ == 0) return 0;
  const Range sample{0, std::min(size_, 2 * std::max(period_, other.period_))};
  std::vector<Run> a = runs(sample), b = other.runs(sample);
  int64_t differing = 0;
  for (size_t i = 0, j = 0; i < a.size();) {
    const int64_t length = std::min(a[i].length, b[j].length);
    if (a[i].owner != b[j].owner) differing += length;
    a[i].length -= length;
    b[j].length -= length;
    if (a[i].length == 0) ++i;
    if (b[j].length == 0) ++j;
  }
  return static_cast<double>(differing) / static_cast<double>(sample.size());
}

}  // namespace shardwright
