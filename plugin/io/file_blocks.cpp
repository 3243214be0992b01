#include "plugin/io/file_blocks.h"
#include <ATen/ops/empty.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <fstream>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

constexpr size_t kMaxBlocks = 1 << 16;
constexpr int64_t kSlabBytes = 1 << 20;

Box heldBox(const Tensor& tensor) {
  if (!isSharded(tensor)) return wholeBox(tensor.sizes());
  const LayoutPtr layout = layoutOf(tensor);
  if (layout->hasPending())
    refuse(describe(tensor), " is a pending sum, so no rank holds its values. Use sw.reshard on it first.");
  return layout->box(layout->mesh().here());
}

void cutBlocks(const Box& held, const Block& block, int64_t maxBytes, std::vector<Block>& blocks) {
  const auto dim = std::ssize(block.offsets);
  if (dim == std::ssize(held)) {
    if (blocks.size() == kMaxBlocks)
      refuse("a rank's piece has more than ", kMaxBlocks, " separate blocks. Use sw.reshard on it first.");
    blocks.push_back(block);
    return;
  }
  const auto rowBytes = static_cast<int64_t>(block.data.nbytes()) / block.data.size(dim);
  const int64_t step = std::max<int64_t>(maxBytes / rowBytes, 1);
  int64_t position = 0;
  for (const Range& range : held[dim].ranges()) {
    for (int64_t begin = range.begin; begin < range.end; begin += step) {
      Block part{block.offsets, block.data.narrow(dim, position, std::min(step, range.end - begin))};
      part.offsets.push_back(begin);
      position += part.data.size(dim);
      cutBlocks(held, part, maxBytes, blocks);
    }
  }
}

// Reads slabs: runs of the file that have one index in each dim before some dim, and all of each dim after
// it.
struct SlabReader {
  std::string path;
  std::ifstream file;
  int64_t offset;
  Shape shape;
  Tensor piece, buffer;
  Box held, slab;

  void read(size_t dim, int64_t first) {
    if (dim == shape.size()) return copySlab(first);
    const int64_t row = product(shape, dim + 1), step = std::max<int64_t>(buffer.numel() / row, 1);
    for (const Range& range : held[dim].ranges()) {
      for (int64_t begin = range.begin; begin < range.end; begin += step) {
        slab[dim] = IndexSet(Range{begin, std::min(begin + step, range.end)});
        row > buffer.numel() ? read(dim + 1, first + begin * row) : copySlab(first + begin * row);
      }
    }
  }

  void copySlab(int64_t first) {
    const Tensor values = buffer.narrow(0, 0, volume(slab)).view(sizesOf(slab));
    file.seekg(offset + first * buffer.element_size());
    file.read(static_cast<char*>(values.mutable_data_ptr()), static_cast<std::streamsize>(values.nbytes()));
    if (!file) refuse(path, " cannot be read, or ends too early. Copy or download it again.");
    const Box wanted = intersect(slab, held);
    put(piece, held, wanted, take(values, slab, wanted).to(piece.options()), false);
  }
};

}  // namespace

void settle(const Tensor& tensor) {
  if (!isSharded(tensor) || !valueOf(tensor).layout()->hasPending()) return;
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  Value& root = valueOf(tensor).root();
  const LayoutPtr settled = root.lastLayout()->settled();
  root.swapIn({transfer(root.piece(), settled, root.record().sumType), settled});
}

std::vector<Block> blocksOf(const Tensor& tensor, int64_t maxBytes) {
  const at::NoGradGuard noGrad;
  const Box held = heldBox(tensor);
  const Tensor piece = isSharded(tensor) ? local(tensor) : tensor.detach();
  if (tensor.numel() == 0) return {{Shape(tensor.dim()), piece.new_empty(tensor.sizes())}};
  std::vector<Block> blocks;
  if (piece.numel() > 0) cutBlocks(held, {{}, piece}, maxBytes, blocks);
  return blocks;
}

void readPiece(const Tensor& tensor, const std::string& path, int64_t offset, at::ScalarType stored) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const Box held = heldBox(tensor);
  if (volume(held) > 0) {
    const int64_t slabElements =
        std::min(tensor.numel(), kSlabBytes / static_cast<int64_t>(elementSize(stored)));
    SlabReader{path,
               std::ifstream(path, std::ios::binary),
               offset,
               tensor.sizes().vec(),
               isSharded(tensor) ? pieceOf(tensor) : tensor,
               at::empty({slabElements}, at::device(at::kCPU).dtype(stored)),
               held,
               wholeBox(tensor.sizes())}
        .read(0, 0);
  }
  if (isSharded(tensor)) valueOf(tensor).written();
}

}  // namespace shardwright
