// Stitching: scattered free pages mapped a second time, side by side, to serve one large request.
//
// Unmapping needs an idle device, and a second mapping does not. The pages keep their place in the heap,
// where they count as lent while a block lives in the alias. The alias outlives the block, so that a step
// which repeats finds it again and makes no driver call.
#pragma once

#include <map>

#include "allocator/heap.h"
#include "allocator/pages.h"

namespace shardwright::allocator {

// Contiguous addresses in an alias, and the places in the heap that they show, in order.
struct Window {
  Address address = 0;
  std::vector<Extent> sources;
};

struct Stitched {
  Block block;
  std::vector<Block*> parts;  // in the order of the window
};

class Aliases {
 public:
  Aliases(Device& device, Pages& pages) : device_(device), pages_(pages) {}

  // A window of `size` bytes that shows only `runs`, which are sorted by address.
  std::optional<Window> find(const std::vector<Run>& runs, size_t size) const;
  // Maps the first `size` bytes of `sources`, which meet at the edges of pages. Empty if there is no room.
  std::optional<Window> create(const std::vector<Extent>& sources, size_t size);
  // Queues the unmapping of every page that no block uses. The device must be idle.
  void trim();
  void regrant();

  // The driver calls that it took to make the present aliases: one a page, and two an alias.
  size_t calls() const { return mappings_ + 2 * aliases_.size(); }
  std::map<Address, Stitched>& blocks() { return blocks_; }
  const std::map<Address, Stitched>& blocks() const { return blocks_; }

 private:
  struct Piece {
    Address address;
    Extent source;
  };
  struct Alias {
    Extent range;
    std::vector<Piece> pieces;
  };

  bool inUse(Extent extent) const;

  Device& device_;
  Pages& pages_;
  std::vector<Alias> aliases_;
  std::map<Address, Stitched> blocks_;
  size_t mappings_ = 0;
};

}  // namespace shardwright::allocator
