#pragma once

#include <memory>
#include <span>

#include "plugin/layout/mesh.h"
#include "plugin/layout/split.h"

namespace shardwright {

using Shape = std::vector<int64_t>;

int64_t product(const Shape& shape, size_t begin = 0, size_t end = SIZE_MAX);
/// The numbers from `begin` up to, but without, `end`.
Shape span(int64_t begin, int64_t end);

/// How a tensor lies along one mesh axis.
struct Placement {
  enum class Kind : uint8_t { Whole, Split, Pending };

  Kind kind = Kind::Whole;
  int dim = -1;
  Split split;
  /// `F`: the split only saves memory, so the tensor is gathered where it meets activations.
  bool stored = false;

  static Placement pending() { return {Kind::Pending}; }
  static Placement heldBy(int holder, int64_t dim, int64_t size) {
    return along(dim, Split(size, {{size, holder}}));
  }
  static Placement along(int64_t dim, Split split, bool stored = false) {
    return {Kind::Split, static_cast<int>(dim), std::move(split), stored};
  }

  bool isWhole() const { return kind == Kind::Whole; }
  bool isSplit() const { return kind == Kind::Split; }
  bool isPending() const { return kind == Kind::Pending; }
  /// The coordinate that a split gives all of the tensor to, or -1. Such a split may name any dim.
  int holder() const { return !stored && split.pattern().size() == 1 ? split.pattern()[0].owner : -1; }
  /// The same, unless the dim is too short to be divided.
  int soleHolder() const { return split.size() > 1 ? holder() : -1; }
  /// Whether every rank holds the same data under both.
  bool matches(const Placement& other) const {
    return kind == other.kind && dim == other.dim && split == other.split;
  }
  bool operator==(const Placement&) const = default;
};

using Placements = std::vector<Placement>;

class Layout;
using LayoutPtr = std::shared_ptr<const Layout>;

/// A global shape and one placement per mesh axis. A rank holds the indices that all axes give it, in
/// ascending order. Layouts are interned: equal ones have one address.
class Layout {
 public:
  static LayoutPtr make(const Mesh& mesh, Shape shape, Placements placements);
  static LayoutPtr whole(const Mesh& mesh, std::span<const int64_t> shape);

  const Mesh& mesh() const { return *mesh_; }
  const Shape& shape() const { return shape_; }
  const Shape& localShape() const { return localShape_; }
  int64_t numel() const { return numel_; }
  int dims() const { return static_cast<int>(shape_.size()); }
  const Placements& placements() const { return placements_; }
  const Placement& operator[](int axis) const { return placements_[axis]; }

  bool isWhole() const { return !hasSplit_ && !hasPending_; }
  bool hasSplit() const { return hasSplit_; }
  bool hasPending() const { return hasPending_; }
  std::vector<int> axesAlong(int64_t dim) const;
  bool splits(int64_t dim) const;

  IndexSet indices(int64_t dim, const Coordinates& at) const;
  IndexSet indices(int64_t dim) const { return indices(dim, mesh_->here()); }
  Box box(const Coordinates& at) const;
  /// Who owns each index of the dim that `axis` splits, counted in this rank's piece were it whole on that
  /// axis.
  Split parts(int axis) const;
  /// Whether each rank holds at most one range of `dim`.
  bool isContiguousAlong(int64_t dim) const;

  LayoutPtr with(int axis, Placement placement) const;
  LayoutPtr settled() const;
  LayoutPtr wholeAlong(int64_t dim) const;
  /// The axes that split `dim` cut it afresh, as plain `S` does.
  LayoutPtr chunkedAlong(int64_t dim) const;
  /// `dim` takes another size, and each split of it is passed through `change`.
  LayoutPtr resized(int64_t dim, int64_t size, const std::function<Split(const Split&)>& change) const;
  /// Dim d becomes dim `where[d]` of `shape`. Dims that no axis splits may map to anything.
  LayoutPtr remapped(Shape shape, const std::vector<int64_t>& where) const;

 private:
  Layout(const Mesh& mesh, Shape shape, Placements placements);

  const Mesh* mesh_;
  Shape shape_, localShape_;
  Placements placements_;
  int64_t numel_;
  bool hasSplit_ = false, hasPending_ = false;
};

/// The indices of a dim of that size which `placements` give to the rank at those coordinates.
IndexSet heldIndices(const Placements& placements, int64_t dim, int64_t size, const Coordinates& at);

/// In place of ratios: two halves, of which the second is cut from the last rank to the first. Every rank
/// then has as many indices before its own as any other, and so an equal share of causal attention.
inline const std::vector<int64_t> kZigzag{1, -1};

/// The split that `axis` gets by cutting each piece that `earlier` leaves of `dim`. A piece consists of
/// groups in the given ratios, and each group is cut alike.
Split cut(const Mesh& mesh, int axis, const Placements& earlier, int64_t dim, int64_t size,
          const std::vector<int64_t>& ratios = {1});

}  // namespace shardwright
