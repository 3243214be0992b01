#include "plugin/training/replica_hashes.h"
#include <ATen/ops/tensor.h>

#include "plugin/comm/agree.h"
#include "plugin/comm/streams.h"
#include "plugin/comm/subject.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/assemble.h"
#include "plugin/layout/error.h"
#include "plugin/rules/call.h"
#include "plugin/training/backlog.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {
namespace {

enum HashField : uint8_t { kExactHash, kRoughHash, kSlack };

}  // namespace

ReplicaHash::ReplicaHash(at::TensorList pieces, const Likeness& likeness, std::string_view remedy)
    : mesh_(likeness.mesh), axes_(likeness.axes) {
  const Aside aside;
  Backlog& backlog = Backlog::of(mesh_);
  const bool waits = mesh_.axes[0].device == "cpu" ||
                     backlog.waitsFor(text(axes_, likeness.name, likeness.site), likeness.restart);
  std::vector<Tensor> captured;
  Readings later{.before = likeness.name, .axes = axes_, .remedy = std::string(remedy)};
  for (const Tensor& piece : pieces) {
    if (!isPlain(piece) || piece.numel() == 0) continue;
    if (piece.unsafeGetTensorImpl()->is_wrapped_number()) {
      // It may come from .item() on a replica, so rounding is allowed for.
      const float number = piece.item().toComplexFloat().real();
      add(at::tensor({std::abs(number), number}));
    } else if (piece.is_cpu()) {
      exact_ = mixed(exact_, checksum(piece));
    } else if (streams::isCapturing(piece.device())) {
      if (!inBackward()) captured.push_back(piece.tensor_data());  // A gradient may be too large to keep.
    } else if (waits) {
      add(sketchOf(piece, likeness.exact).cpu());
    } else {
      later.entries.push_back(
          {.sample = std::make_shared<HostSample>(sketchOf(piece, likeness.exact)), .mayRound = true});
    }
  }
  if (!captured.empty())
    replays::noteReplicas(std::move(captured),
                          {mesh_, likeness.name, axes_, likeness.exact, true, likeness.site});
  // All ranks add one, whatever they have.
  if (!waits) backlog.add(std::move(later));
}

void ReplicaHash::add(const Tensor& sketch) {
  if (!sketch.is_floating_point()) {
    exact_ = mixed(exact_, checksum(sketch));
    return;
  }
  const double norm = sketch.const_data_ptr<float>()[0], projection = sketch.const_data_ptr<float>()[1];
  // The signs alternate, so that two batches which have changed places do not cancel.
  const double sign = ++slack_ % 2 == 0 ? -1 : 1;
  const double share = (std::log(norm) + projection / norm) / kRoughShare;
  if (std::isfinite(share)) rough_ += sign * share;
  exact_ = mixed(exact_, norm > 0 ? 1 : 0);
}

void ReplicaHash::appendTo(Shape& report) {
  position_ = report.size();
  report.insert(report.end(), {static_cast<int64_t>(exact_), std::llround(rough_), slack_});
}

std::optional<std::string> ReplicaHash::unlike(const std::vector<Shape>& reports) const {
  const auto field = [&](size_t rank, HashField k) { return reports[rank][position_ + k]; };
  const std::vector<Coordinates> ranks = mesh_.everywhere();
  for (size_t r = 0; r < ranks.size(); ++r) {
    Coordinates first = ranks[r];
    for (int a = 0; a < mesh_.rank(); ++a) first[a] = (axes_ >> a & 1) != 0 ? 0 : first[a];
    const size_t twin = mesh_.position(first);
    if (field(r, kExactHash) == field(twin, kExactHash) &&
        std::abs(field(r, kRoughHash) - field(twin, kRoughHash)) <= 2 * field(r, kSlack))
      continue;
    Backlog::of(mesh_).waitAgain();
    return text(rankText(mesh_, first), " and ", rankText(mesh_, ranks[r]));
  }
  return std::nullopt;
}

void requireAlike(at::TensorList tensors, const Likeness& likeness, std::string_view remedy) {
  const traffic::Diversion unlogged;
  ReplicaHash hash(tensors, likeness, remedy);
  Shape report{0};
  if (likeness.axes == ~0U)
    for (const Tensor& tensor : tensors) report[0] = static_cast<int64_t>(mixed(report[0], tensor.numel()));
  hash.appendTo(report);
  const std::vector<Shape> reports = Backlog::of(likeness.mesh).meet(report);
  if (const auto ranks = hash.unlike(reports))
    refuse(likeness.name, " differs between ranks ", *ranks, ". ", remedy);
  if (std::ranges::any_of(reports, [&](const Shape& other) { return other[0] != report[0]; }))
    refuse(likeness.name, " differs in size between ranks. ", remedy);
}

unsigned replicatedAxes(const Layout& layout) {
  unsigned axes = 0;
  for (int a = 0; a < layout.mesh().rank(); ++a)
    if (layout[a].isWhole() && layout.mesh().axes[a].size > 1) axes |= 1U << a;
  return axes;
}

}  // namespace shardwright
