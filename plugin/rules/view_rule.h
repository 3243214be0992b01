#pragma once

#include "plugin/comm/transfer.h"
#include "plugin/rules/call.h"

namespace shardwright {

using LocalView = std::function<Tensor(const Tensor&)>;

/// How each rank makes its pieces of a view operator's results: it takes `narrow` of the source's piece, if
/// set; then `read`s a copy of that, if set; and then takes each result's `local` view.
struct ViewRule {
  struct Output {
    /// The global geometry, which is filled in before the operator's rule runs.
    Shape shape;
    at::DimVector strides;
    int64_t offset = 0;

    LayoutPtr layout;
    LocalView local;
  };

  /// The first argument has the source's global geometry, but no data.
  Call call;
  LayoutPtr source;
  /// Set while the source's pieces have gaps that its global strides do not tell of, as after a strided
  /// slice.
  bool irregular = false;
  /// See Entry::usesHint.
  LayoutPtr hint;
  std::vector<Output> outputs;

  LocalView narrow;
  /// The layout of what `narrow` gives.
  LayoutPtr narrowed;
  std::function<Tensor(const Piece&)> read;
  /// Brings a changed copy back into the piece that it was read from.
  std::function<void(const Tensor& copy, const Piece&)> writeBack;

  /// Reads a copy under `layout`, unless the data lies so already and `always` is false.
  void moveTo(const LayoutPtr& layout, bool always = false);
  /// The view operator itself, for pieces that take the same arguments as the whole.
  LocalView same() const;
  void set(size_t k, LayoutPtr layout, LocalView local) {
    outputs[k].layout = std::move(layout);
    outputs[k].local = std::move(local);
  }
};

}  // namespace shardwright
