// Operators that join or repeat tensors. Along a split dim, every element stays with its owner.
#include <set>

#include "ops/common/support.h"

namespace shardwright {
namespace {

// cat passes over tensors of shape [0], whatever shape the others have.
bool isPassedOver(const Tensor& tensor) { return tensor.dim() == 1 && tensor.numel() == 0; }

// A short whole tensor goes to its neighbour's owner, so that pieces stay in one range; a long one is cut.
Split splitAmong(const std::vector<Tensor>& parts, size_t k, int64_t dim, int a) {
  const LayoutPtr own = layoutOf(parts[k]);
  if ((*own)[a].isSplit()) return (*own)[a].split;
  const int64_t size = parts[k].size(dim);
  const int ranks = own->mesh().axes[a].size;
  const size_t neighbour = k == 0 ? 1 : k - 1;
  const Split split = (*layoutOf(parts[neighbour]))[a].split;
  if (split.size() <= size * ranks) return Split::chunk(size, ranks);
  const int64_t edge = k == 0 ? 0 : split.size() - 1;
  return {size, {{size, split.runs({edge, edge + 1})[0].owner}}};
}

Stack catAcross(const Local& local, int64_t dim, Dim joined) {
  std::vector<Tensor> parts, pieces;
  for (const Tensor& tensor : local[0].toTensorVector()) {
    if (tensor.dim() == std::ssize(local.rule.result(0).dims)) {
      parts.push_back(tensor);
    } else {
      pieces.push_back(pieceOf(tensor));
    }
  }
  Shape shape = parts[0].sizes().vec();
  shape[dim] = 0;
  std::vector<LayoutPtr> layouts;
  for (const Tensor& part : parts) {
    shape[dim] += part.size(dim);
    layouts.push_back(layoutOf(part));
  }
  LayoutPtr result = local.layout(0, shape);
  for (int a = 0; a < local.mesh.rank(); ++a) {
    if (local.factors[a].dim != joined.factor) continue;
    std::vector<Split> splits;
    for (size_t k = 0; k < parts.size(); ++k) {
      splits.push_back(splitAmong(parts, k, dim, a));
      layouts[k] = layouts[k]->with(a, Placement::along(dim, splits.back()));
    }
    result = result->with(a, Placement::along(dim, Split::concatenate(splits)));
  }
  const at::MemoryFormat format = parts[0].suggest_memory_format();
  bool oneFormat = pieces.empty() && format != at::MemoryFormat::Contiguous;
  for (size_t k = 0; k < parts.size(); ++k) {
    pieces.push_back(obtain(parts[k], layouts[k]));
    oneFormat &= parts[k].suggest_memory_format() == format;
  }
  Tensor whole = wrap(at::cat(pieces, dim), result, oneFormat ? parts[0].strides() : at::IntArrayRef());
  const auto withinCap = [](const Placement& placement) { return placement.split.withinCap(); };
  return {std::ranges::all_of(result->placements(), withinCap) ? whole
                                                               : laidOut(whole, result->chunkedAlong(dim))};
}

void cat(Rule& r) {
  const std::vector<Tensor> tensors = r.call()[0].toTensorVector();
  const auto first = std::ranges::find_if_not(tensors, isPassedOver);
  const int64_t count = first == tensors.end() ? 1 : first->dim(), dim = r.call().dim("dim", count);
  if (!r.require(count > 0)) return;
  Dims dims = wholeAt(r.factors(count), {dim});
  if (std::ranges::any_of(tensors, [&](const Tensor& t) { return t.dim() == count && splitsDim(t, dim); })) {
    dims[dim] = r.factor(Kind::Exchange).loosely();
    r.across = [dim, joined = dims[dim]](const Local& local) { return catAcross(local, dim, joined); };
  }
  for (int k = 0; k < std::ssize(tensors); ++k)
    if (count == 1 || !isPassedOver(tensors[k])) r.in(0, dims, k).require(tensors[k].dim() == count);
  r.out(dims).linear(0);
}

// The axes on which each tensor lies on one rank or on all, and not all on the same.
std::vector<int> axesOfHolders(const std::vector<Tensor>& parts, const Mesh& mesh) {
  std::vector<int> axes;
  for (int a = 0; a < mesh.rank(); ++a) {
    std::set<int> holders;
    for (const Tensor& part : parts)
      if (isSharded(part) && !(*layoutOf(part))[a].isWhole()) holders.insert((*layoutOf(part))[a].holder());
    if (holders.size() > 1 && !holders.contains(-1)) axes.push_back(a);
  }
  return axes;
}

// Tensors that different ranks hold stay there, as runs of the joined dim.
std::optional<Stack> joinAtHolders(const Call& call) {
  std::vector<Tensor> parts = call[0].toTensorVector();
  const std::vector<int> axes = axesOfHolders(parts, meshOf(call));
  const bool stacks = baseName(call.op) != "cat";
  const auto isRegular = [&](const Tensor& part) {
    return part.numel() > 0 && (stacks ? part.sizes() == parts[0].sizes() : part.dim() == parts[0].dim());
  };
  if (axes.empty() || !std::ranges::all_of(parts, isRegular)) return std::nullopt;
  const int64_t dim = call.dim("dim", parts[0].dim() + (stacks ? 1 : 0));
  bool changes = stacks;
  for (Tensor& part : parts) {
    if (stacks) part = part.unsqueeze(dim);
    if (!isSharded(part)) continue;
    LayoutPtr layout = layoutOf(part);
    for (const int a : axes)
      if (const int holder = (*layout)[a].holder(); holder >= 0)
        layout = layout->with(a, Placement::heldBy(holder, dim, part.size(dim)));
    changes |= layout != layoutOf(part);
    part = laidOut(part, layout);
  }
  return changes ? std::optional(Stack{at::cat(parts, dim)}) : std::nullopt;
}

void stack(Rule& r) {
  Dims dims = r.factors(std::ssize(r.operands()[0].shape));
  r.in(0, dims).linear(0);
  dims.insert(dims.begin() + r.call().dim("dim", std::ssize(dims) + 1), Dim{});
  r.out(dims);
}

std::optional<Stack> repeat(const Call& call) {
  Tensor self = call.tensor(0);
  const Shape repeats = call.ints("repeats");
  if (std::ssize(repeats) < self.dim() || std::ranges::any_of(repeats, [](int64_t n) { return n < 0; }))
    return std::nullopt;
  // Summed later, the copies would each travel, and might be rounded apart.
  if (product(repeats) > 1) self = laidOut(self, layoutOf(self)->settled());
  while (self.dim() < std::ssize(repeats)) self = self.unsqueeze(0);
  LayoutPtr layout = layoutOf(self);
  for (int64_t d = 0; d < self.dim(); ++d)
    layout = layout->resized(d, self.size(d) * repeats[d],
                             [&](const Split& split) { return split.tiled(repeats[d]); });
  return Stack{wrap(pieceOf(self).repeat(repeats), layout)};
}

SHARDWRIGHT_RULES(join) {
  kernel({"cat"}, joinAtHolders).then(cat);
  kernel({"stack", "_stack"}, joinAtHolders).then(stack);
  kernel({"repeat"}, repeat).declares([](Rule& r) {
    const Shape repeats = r.call().ints("repeats");
    Dims dims(repeats.size());
    for (int64_t d = std::ssize(dims) - r.dims(0); d >= 0 && d < std::ssize(dims); ++d)
      if (repeats[d] == 1) dims[d] = r.factor();
    r.broadcast(0, dims).out(dims);
  });
  composite({"_chunk_cat"});
}

}  // namespace
}  // namespace shardwright
