#include "allocator/aliases.h"

namespace shardwright::allocator {

std::optional<Window> Aliases::find(const std::vector<Run>& runs, size_t size) const {
  Window window;
  for (const Alias& alias : aliases_) {
    if (alias.range.size < size) continue;
    size_t filled = 0;  // a window stays within one alias, even where the next one adjoins it
    for (const auto& [address, source] : alias.pieces) {
      auto run =
          std::ranges::upper_bound(runs, source.begin, {}, [](const Run& r) { return r.extent.end(); });
      for (; run != runs.end() && run->extent.begin < source.end(); ++run) {
        const Address begin = std::max(run->extent.begin, source.begin);
        const Address end = std::min(run->extent.end(), source.end());
        const Address shown = address + (begin - source.begin);
        if (filled == 0 || shown != window.address + filled) {  // after a gap, the window starts anew
          window.address = shown;
          window.sources.clear();
          filled = 0;
        }
        window.sources.push_back({begin, std::min(end - begin, size - filled)});
        filled += window.sources.back().size;
        if (filled == size) return window;
      }
    }
  }
  return std::nullopt;
}

std::optional<Window> Aliases::create(const std::vector<Extent>& sources, size_t size) {
  Window window;
  std::vector<Extent> wholePages;
  for (size_t i = 0; size != 0; i++) {
    const Extent source{sources.at(i).begin, std::min(size, sources[i].size)};
    window.sources.push_back(source);
    wholePages.push_back(pages_.around(source));
    size -= source.size;
  }
  const Address begin = pages_.alias(wholePages);
  if (begin == 0) return std::nullopt;
  Alias& alias = aliases_.emplace_back(Alias{{begin, 0}, {}});
  for (const Extent& source : wholePages) {
    alias.pieces.push_back({alias.range.end(), source});
    alias.range.size += source.size;
    mappings_ += pages_.count(source);
  }
  window.address = begin + (sources.front().begin - wholePages.front().begin);
  return window;
}

bool Aliases::inUse(Extent extent) const {
  const auto above = blocks_.lower_bound(extent.end());
  return above != blocks_.begin() && std::prev(above)->second.block.end() > extent.begin;
}

void Aliases::trim() {
  for (Alias& alias : aliases_) {
    std::vector<Piece> kept;
    std::vector<Extent> unused;
    for (const Piece& piece : alias.pieces) {
      pages_.forEach(piece.source, [&](Address source, const Page& page) {
        const Extent mapping{piece.address + (source - piece.source.begin), page.size};
        if (!inUse(mapping)) {
          if (unused.empty() || unused.back().end() != mapping.begin) unused.push_back({mapping.begin, 0});
          unused.back().size += page.size;
          mappings_--;
        } else if (source != piece.source.begin && !kept.empty() &&
                   kept.back().address + kept.back().source.size == mapping.begin) {
          kept.back().source.size += page.size;
        } else {
          kept.push_back({mapping.begin, {source, page.size}});
        }
      });
    }
    for (const Extent& mappings : unused) pages_.unmapLater(mappings);
    alias.pieces = std::move(kept);
    if (alias.pieces.empty()) pages_.unreserveLater(alias.range);
  }
  std::erase_if(aliases_, [](const Alias& alias) { return alias.pieces.empty(); });
}

void Aliases::regrant() {
  for (const Alias& alias : aliases_) {
    for (const Piece& piece : alias.pieces) device_.grantAccess({piece.address, piece.source.size});
  }
}

}  // namespace shardwright::allocator
