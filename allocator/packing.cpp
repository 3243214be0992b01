#include "allocator/packing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardwright::allocator {
namespace {

// A page costs two driver calls, and a gap strands about half a page. So the capacity is cut into more pages
// the more gaps have been seen, and into half as many for huge blocks, which make few.
constexpr size_t kLargestPage = 32 * kMiB;
constexpr size_t kUsualPages = 4096;
constexpr size_t kLeastPagesPerGap = 40;
constexpr size_t kMostPagesPerGap = 200;
constexpr size_t kHugeBlocksInDevice = 64;

// The shares of the capacity that may be stranded before blocks are placed with care, and before aliases are
// made for no other purpose. From there to the last share, an alias has to save less and less for its calls.
constexpr double kPlacingShare = 0.003;
constexpr double kStitchingShare = 0.005;
constexpr double kLastShare = 0.0075;
constexpr double kBytesForACallAtFirst = 1000e3;
constexpr double kBytesForACallAtLast = 30e3;

// Nothing is done on a device that is this empty. Unless the peak is rising, nothing is done either if it
// leaves room for a few of the largest requests, and nothing is stitched while the live bytes do.
constexpr double kEmptyShare = 0.1;
constexpr double kRoomyShare = 0.75;
constexpr size_t kRequestsAhead = 4;
constexpr double kLooksRemembered = 16;
constexpr double kSlackPerSpared = 16;

// Bytes between two live ones of the same page cannot even be an end of an alias.
constexpr int64_t kEnclosedWeight = 2;
constexpr size_t kCallsOfAnAlias = 4;  // apart from those for its whole pages
constexpr size_t kMostWholePages = 24;
constexpr size_t kEndsTried = 12;

void keepLargest(std::vector<Extent>& extents) {
  std::ranges::stable_sort(extents, std::greater(), &Extent::size);
  extents.resize(std::min(extents.size(), kEndsTried));
}

}  // namespace

const std::vector<Run>& Packing::gaps(const Heap& heap) {
  heap.findRuns([](const Block& block) { return isFree(block) || block.state == BlockState::Pending; },
                gaps_);
  return gaps_;
}

void Packing::growing(const Heap& heap, size_t capacity) {
  capacity_ = capacity;
  if (!heap.small()) mostGaps_ = std::max(mostGaps_, gaps(heap).size());
}

size_t Packing::pageSize(size_t request) const {
  if (smallestPages_) return granule_;
  size_t pages = std::max(kUsualPages, kLeastPagesPerGap * mostGaps_);
  if (request >= capacity_ / kHugeBlocksInDevice) pages /= 2;
  const size_t size = capacity_ / std::min(pages, kMostPagesPerGap * (mostGaps_ + 2));
  return std::max(granule_, std::min(size, kLargestPage) / granule_ * granule_);
}

// Stitching costs calls in every step, and the smallest pages cost them once.
void Packing::released() { smallestPages_ = smallestPages_ || stitchCalls_ * granule_ > capacity_; }

void Packing::look(const Heap& heap, size_t live) {
  const auto capacity = static_cast<double>(capacity_);
  const auto now = static_cast<double>(live);
  recentLive_ += (now - recentLive_) / kLooksRemembered;
  const bool newPeak = std::exchange(mostLiveAtLook_, mostLive_) < mostLive_;
  const auto roomyAt = [&](size_t bytes) {
    return !newPeak && static_cast<double>(bytes + kRequestsAhead * largestRequest_) < kRoomyShare * capacity;
  };
  level_ = Level::Loose;
  // While live bytes fall there are many gaps, which close by themselves.
  if (now < kEmptyShare * capacity || now < recentLive_ || roomyAt(mostLive_)) return;

  double stranded = 0;
  for (const Run& gap : gaps(heap))
    stranded += static_cast<double>(gap.extent.size - pages_.inside(gap.extent).size);
  // A program that has come to the smallest pages has run long enough for its peak to say what can be spared.
  if (smallestPages_)
    stranded -= static_cast<double>(capacity_ - std::min(capacity_, mostLive_)) / kSlackPerSpared;
  if (stranded > kPlacingShare * capacity) level_ = Level::Placing;
  if (stranded > kStitchingShare * capacity && !roomyAt(live)) level_ = Level::Stitching;
  const double urgency = (stranded / capacity - kStitchingShare) / (kLastShare - kStitchingShare);
  bytesForACall_ =
      std::lround(std::lerp(kBytesForACallAtFirst, kBytesForACallAtLast, std::min(urgency, 1.0)));
}

int64_t Packing::harm(Extent gap) const {
  if (gap.size == 0) return 0;
  const Extent page = pages_.around({gap.begin, 1});
  if (page.begin < gap.begin && gap.end() < page.end())
    return kEnclosedWeight * static_cast<int64_t>(gap.size);
  return static_cast<int64_t>(gap.size - pages_.inside(gap).size);
}

std::vector<Extent> Packing::place(const std::vector<Run>& runs, size_t size, bool mayStitch) {
  std::optional<Choice> best = inOneRun(runs, size);
  if (mayStitch && level_ == Level::Stitching) {
    std::optional<Choice> stitched = betweenEnds(runs, size);
    if (stitched && stitched->cost < (best ? best->cost : 0)) best = std::move(stitched);
  }
  if (!best) return {};
  stitchCalls_ += best->calls;
  return std::move(best->sources);
}

// At either end of a run. Of equal places, the smallest run wins.
std::optional<Packing::Choice> Packing::inOneRun(const std::vector<Run>& runs, size_t size) const {
  std::optional<std::pair<int64_t, size_t>> least;
  Address begin = 0;
  for (const auto& [first, gap] : runs) {
    if (gap.size < size) continue;
    const int64_t before = harm(gap);
    for (const bool low : {true, false}) {
      const std::pair cost{harm({low ? gap.begin + size : gap.begin, gap.size - size}) - before, gap.size};
      if (least && *least <= cost) continue;
      least = cost;
      begin = low ? gap.begin : gap.end() - size;
    }
  }
  if (!least) return std::nullopt;
  return Choice{least->first, {{begin, size}}};
}

// The stranded head of one run, whole pages of the smallest runs, and the stranded tail that they leave the
// least of.
std::optional<Packing::Choice> Packing::betweenEnds(std::vector<Run> runs, size_t size) const {
  std::ranges::stable_sort(runs, {}, [](const Run& run) { return run.extent.size; });
  std::vector<Extent> heads{{}};
  std::vector<Extent> tails;
  std::vector<Extent> whole;
  std::vector<size_t> sums{0};  // of the first so many whole pages
  for (const Run& run : runs) {
    const auto [head, tail] = pages_.ends(run.extent);
    if (head.size != 0 && head.size < size) heads.push_back(head);
    if (tail.size != 0) tails.push_back(tail);
    if (whole.size() == kMostWholePages) continue;
    const Extent inside = pages_.inside(run.extent);
    for (Address at = inside.begin; at < inside.end() && whole.size() < kMostWholePages;
         at = whole.back().end()) {
      whole.push_back(pages_.around({at, 1}));
      sums.push_back(sums.back() + whole.back().size);
    }
  }
  keepLargest(heads);
  keepLargest(tails);

  std::optional<Choice> best;
  for (const Extent& tail : tails) {
    const Address tailsPageEnd = pages_.around(tail).end();
    for (const Extent& head : heads) {
      if (head.end() == tailsPageEnd) continue;  // no page may appear twice
      const size_t rest = size - head.size;
      const auto sum = std::ranges::lower_bound(sums, rest - std::min(rest, tail.size));
      if (sum == sums.end() || *sum >= rest) continue;
      const auto count = sum - sums.begin();
      const size_t calls = kCallsOfAnAlias + count;
      const int64_t cost = kEnclosedWeight * static_cast<int64_t>(*sum + tail.size - rest) +
                           bytesForACall_ * static_cast<int64_t>(calls) -
                           static_cast<int64_t>(head.size + tail.size);
      if (best && best->cost <= cost) continue;
      best = Choice{cost, {whole.begin(), whole.begin() + count}, calls};
      if (head.size != 0) best->sources.insert(best->sources.begin(), head);
      best->sources.push_back({tail.begin, rest - *sum});
    }
  }
  return best;
}

}  // namespace shardwright::allocator
