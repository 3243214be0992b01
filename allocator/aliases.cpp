#include "allocator/aliases.h"

namespace shardwright::allocator {
namespace {

// Collects a window from parts that arrive in the order of their addresses in the alias.
class WindowBuilder {
 public:
  explicit WindowBuilder(size_t size) : size_(size) {}

  // True once the window is complete. A part that does not adjoin the previous one starts it anew.
  bool add(Address address, Extent source) {
    if (address != window_.address + filled_) {
      window_.address = address;
      window_.sources.clear();
      filled_ = 0;
    }
    source.size = std::min(source.size, size_ - filled_);
    window_.sources.push_back(source);
    filled_ += source.size;
    return filled_ == size_;
  }
  Window take() { return std::move(window_); }

 private:
  size_t size_;
  size_t filled_ = 0;
  Window window_;
};

}  // namespace

std::optional<Window> Aliases::find(const std::vector<Run>& runs, size_t size) const {
  WindowBuilder builder(size);
  for (const Alias& alias : aliases_) {
    if (alias.range.size < size) continue;
    builder.add(0, {});  // a window stays within one alias, even where the next one adjoins it
    for (const auto& [address, source] : alias.pieces) {
      auto run =
          std::ranges::upper_bound(runs, source.begin, {}, [](const Run& r) { return r.extent.end(); });
      for (; run != runs.end() && run->extent.begin < source.end(); ++run) {
        const Address begin = std::max(run->extent.begin, source.begin);
        const Address end = std::min(run->extent.end(), source.end());
        if (builder.add(address + (begin - source.begin), {begin, end - begin})) return builder.take();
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
    for (const Piece& piece : alias.pieces) {
      pages_.forEach(piece.source, [&](Address source, const Page& page) {
        const Extent mapping{piece.address + (source - piece.source.begin), page.size};
        if (!inUse(mapping)) {
          pages_.unmapLater(mapping);
          mappings_--;
        } else if (source != piece.source.begin && !kept.empty() &&
                   kept.back().address + kept.back().source.size == mapping.begin) {
          kept.back().source.size += page.size;
        } else {
          kept.push_back({mapping.begin, {source, page.size}});
        }
      });
    }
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
