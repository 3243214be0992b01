// Physical pages and their mappings. Each operation is all or nothing, whichever driver call fails.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "allocator/ledger.h"

namespace shardwright::allocator {

class Pages {
 public:
  explicit Pages(Device& device) : device_(device) {}

  // Backs `extent` with new pages of at most `pageSize` bytes. False when memory is exhausted.
  bool back(Extent extent, size_t pageSize);
  // Maps the pages of `sources` a second time, one after the other, in a new range. 0 if there is no room.
  Address alias(const std::vector<Extent>& sources);

  // These queue the driver's calls for sweep(). The device must be done with the addresses.
  void discard(Extent wholePages);
  void unmapLater(Extent extent);
  void unreserveLater(Extent range);
  // Makes the queued calls in order. If one throws, it and the rest stay queued for the next sweep.
  void sweep();

  Extent inside(Extent mapped) const;  // the whole pages within; may be empty
  Extent around(Extent mapped) const;  // the pages that it touches
  // The parts of pages at its two ends, from and to the edge of a page. Either is empty if there is none.
  std::pair<Extent, Extent> ends(Extent mapped) const;
  size_t count(Extent wholePages) const;
  template <typename Visit>
  void forEach(Extent wholePages, const Visit& visit) const {
    for (auto page = pages_.lower_bound(wholePages.begin);
         page != pages_.end() && page->first < wholePages.end(); ++page) {
      visit(page->first, page->second);
    }
  }

  size_t bytes() const { return bytes_; }
  void regrant();

 private:
  void releaseLater(PageHandle page);
  void sweepQuietly();

  Device& device_;
  std::map<Address, Page> pages_;  // by the address of their first mapping
  std::deque<std::function<void()>> chores_;
  size_t bytes_ = 0;
};

}  // namespace shardwright::allocator
