#include "allocator/pages.h"

namespace shardwright::allocator {

bool Pages::back(Extent extent, size_t pageSize) {
  sweep();  // these addresses may still await their unmapping
  std::vector<Page> made;
  size_t mapped = 0;
  const auto undo = [&] {
    if (mapped != 0) unmapLater({extent.begin, mapped});
    for (const Page& page : made) releaseLater(page.handle);
    sweepQuietly();
  };
  try {
    for (size_t done = 0; done < extent.size; done += pageSize) {
      const size_t size = std::min(pageSize, extent.size - done);
      const std::optional<PageHandle> handle = device_.createPage(size);
      if (!handle) {
        undo();
        return false;
      }
      made.push_back({size, *handle});
    }
    for (const Page& page : made) {
      device_.map({extent.begin + mapped, page.size}, page.handle);
      mapped += page.size;
    }
    device_.grantAccess(extent);
  } catch (...) {
    undo();
    throw;
  }
  for (size_t i = 0; i < made.size(); i++) pages_.emplace(extent.begin + i * pageSize, made[i]);
  bytes_ += extent.size;
  return true;
}

Address Pages::alias(const std::vector<Extent>& sources) {
  size_t size = 0;
  for (const Extent& source : sources) size += source.size;
  const Address begin = device_.reserve(size);
  if (begin == 0) return 0;
  size_t mapped = 0;
  try {
    for (const Extent& source : sources) {
      forEach(source, [&](Address, const Page& page) {
        device_.map({begin + mapped, page.size}, page.handle);
        mapped += page.size;
      });
    }
    device_.grantAccess({begin, size});
  } catch (...) {
    if (mapped != 0) unmapLater({begin, mapped});
    unreserveLater({begin, size});
    sweepQuietly();
    throw;
  }
  return begin;
}

void Pages::discard(Extent wholePages) {
  unmapLater(wholePages);
  forEach(wholePages, [&](Address, const Page& page) { releaseLater(page.handle); });
  pages_.erase(pages_.lower_bound(wholePages.begin), pages_.lower_bound(wholePages.end()));
  bytes_ -= wholePages.size;
}

void Pages::unmapLater(Extent extent) {
  chores_.emplace_back([this, extent] { device_.unmap(extent); });
}

void Pages::unreserveLater(Extent range) {
  chores_.emplace_back([this, range] { device_.unreserve(range); });
}

void Pages::releaseLater(PageHandle page) {
  chores_.emplace_back([this, page] { device_.releasePage(page); });
}

void Pages::sweep() {
  for (; !chores_.empty(); chores_.pop_front()) chores_.front()();
}

void Pages::sweepQuietly() {
  try {
    sweep();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
  }
}

Extent Pages::inside(Extent mapped) const {
  const auto first = pages_.lower_bound(mapped.begin);
  if (first == pages_.end() || first->first + first->second.size > mapped.end()) return {mapped.begin, 0};
  const auto last = std::prev(pages_.lower_bound(mapped.end()));
  const Address lastEnd = last->first + last->second.size;
  return {first->first, (lastEnd <= mapped.end() ? lastEnd : last->first) - first->first};
}

Extent Pages::around(Extent mapped) const {
  const auto first = std::prev(pages_.upper_bound(mapped.begin));
  const auto last = std::prev(pages_.lower_bound(mapped.end()));
  return {first->first, last->first + last->second.size - first->first};
}

std::pair<Extent, Extent> Pages::ends(Extent mapped) const {
  const Extent first = around({mapped.begin, 1});
  const Extent last = around({mapped.end() - 1, 1});
  const bool hasHead = first.begin < mapped.begin && first.end() <= mapped.end();
  const bool hasTail = last.end() > mapped.end() && last.begin >= mapped.begin;
  return {{mapped.begin, hasHead ? first.end() - mapped.begin : 0},
          {last.begin, hasTail ? mapped.end() - last.begin : 0}};
}

size_t Pages::count(Extent wholePages) const {
  return std::distance(pages_.lower_bound(wholePages.begin), pages_.lower_bound(wholePages.end()));
}

void Pages::regrant() {
  for (const auto& [address, page] : pages_) device_.grantAccess({address, page.size});
}

}  // namespace shardwright::allocator
