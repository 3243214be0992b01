#include "plugin/training/replica_hashes.h"
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <c10/core/Event.h>

#include <deque>
#include <mutex>

#include "plugin/comm/agree.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/streams.h"
#include "plugin/comm/subject.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/assemble.h"
#include "plugin/layout/error.h"
#include "plugin/rules/call.h"
#include "plugin/torch_internals.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {
namespace {

constexpr int kWaitingCalls = 2;
enum HashField : uint8_t { kExactHash, kRoughHash, kSlack, kArrived };
// Replicas of weights drift in their last bits, and half precision then rounds activations differently.
constexpr double kRoughShare = 0.02;
// A mask's lowest number would otherwise overflow the norm.
constexpr double kLargestSketched = 1e9;
constexpr int64_t kMostCopied = 1 << 22, kMostBytesFetched = 1 << 18;

std::mutex seriesMutex;

// Neither the program's modes nor a graph should see this work.
struct Aside {
  at::NoGradGuard noGrad;
  Unrecorded unrecorded;
  c10::impl::ExcludeDispatchKeyGuard unseen{c10::python_ks | c10::autocast_dispatch_keyset};
};

bool isPlain(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {kShardedKey, c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided && !tensor.is_meta() &&
         !tensor.is_nested() && !tensor.is_quantized();
}

bool hasPlainMemory(const Tensor& tensor) { return isPlain(tensor) && tensor.numel() > 0; }

// A few bytes as they are, which takes no kernel. Otherwise a hash, or else the norm and a projection, which
// change only a little if the values do.
Tensor sketchOnDevice(const Tensor& piece, bool exact) {
  if (piece.numel() == 0) return at::empty({0}, piece.options().dtype(at::kByte));
  if (exact || !piece.is_floating_point())
    return piece.nbytes() > kMostBytesFetched ? hashOnDevice(piece)
                                              : flat(piece).as_strided({piece.numel()}, {1}).view(at::kByte);
  const auto waves = [](const Tensor& like) {
    return at::arange(like.size(-1), like.options().dtype(at::kFloat)).sin_();
  };
  if (piece.numel() > kMostCopied && piece.dim() > 1 && piece.is_contiguous()) {
    // Logits leave no room for copies of them.
    const Tensor rows = piece.flatten(0, -2).mv(waves(piece).to(piece.dtype())).to(at::kFloat);
    const Tensor norm =
        at::linalg_vector_norm(piece, 2, {}, false, c10::promoteTypes(piece.scalar_type(), at::kFloat));
    return at::stack({norm.to(at::kFloat), waves(rows).dot(rows)});
  }
  const Tensor values = flat(piece).to(at::kFloat).clamp(-kLargestSketched, kLargestSketched);
  return at::stack({values.norm(), waves(values).mul_(values).sum()});
}

}  // namespace

struct ReplicaHash::Series {
  const Mesh* mesh = nullptr;
  std::string name;
  unsigned axes = 0;
  int calls = 0;
  /// Each call's sketches, in pinned memory, with the event of their arrival.
  std::deque<std::pair<std::vector<Tensor>, c10::Event>> sketches;
  int64_t arrived = 0, agreed = 0;
};

std::map<std::string, ReplicaHash::Series>& ReplicaHash::allSeries() {
  static auto* const all = new std::map<std::string, Series>;
  return *all;
}

ReplicaHash::ReplicaHash(at::TensorList pieces, const Likeness& likeness)
    : mesh_(likeness.mesh), axes_(likeness.axes) {
  const Aside aside;
  std::vector<Tensor> onDevice, captured;
  for (const Tensor& piece : pieces) {
    // A rank whose piece is empty must keep its series in step with the others'.
    if (!isPlain(piece) || (piece.numel() == 0 && piece.is_cpu())) continue;
    if (piece.unsafeGetTensorImpl()->is_wrapped_number()) {
      // It may come from .item() on a replica, so rounding is allowed for.
      const float number = piece.item().toComplexFloat().real();
      add(at::tensor({std::abs(number), number}));
    } else if (piece.is_cpu()) {
      exact_ = mixed(exact_, checksum(piece));
    } else if (!streams::isCapturing(piece.device())) {
      onDevice.push_back(piece);
    } else if (!inBackward()) {  // A gradient may be too large to keep.
      captured.push_back(piece.tensor_data());
    }
  }
  if (!captured.empty()) replays::noteReplicas(std::move(captured), likeness);
  if (onDevice.empty()) return;
  const std::lock_guard lock(seriesMutex);
  Series& series = allSeries()[text(mesh_.name, axes_, likeness.name, likeness.site)];
  if (series.mesh == nullptr) series = {&mesh_, likeness.name, axes_};
  if (likeness.restart) series.calls = 0;
  series_ = &series;
  late_ = series.calls >= kWaitingCalls;
  if (!late_) {
    ++series.calls;
    for (const Tensor& piece : onDevice) add(sketchOnDevice(piece, likeness.exact).cpu());
    return;
  }

  addEarlier(series, std::exchange(series.agreed, 0));
  while (series.arrived < std::ssize(series.sketches) && series.sketches[series.arrived].second.query())
    ++series.arrived;
  const c10::Stream stream = *streams::current(onDevice[0].device());
  for (Tensor& piece : onDevice) {
    const Tensor sketch = sketchOnDevice(piece, likeness.exact);
    piece = at::empty_like(sketch, at::TensorOptions(at::kCPU).pinned_memory(true)).copy_(sketch, true);
  }
  series.sketches.emplace_back(onDevice, c10::Event(stream.device_type())).second.record(stream);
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

void ReplicaHash::addEarlier(Series& series, int64_t calls) {
  for (; calls > 0; --calls, --series.arrived, series.sketches.pop_front())
    for (const Tensor& sketch : series.sketches.front().first) add(sketch);
}

void ReplicaHash::appendTo(Shape& report) {
  position_ = report.size();
  report.insert(report.end(),
                {static_cast<int64_t>(exact_), std::llround(rough_), slack_, late_ ? series_->arrived : 0});
}

std::optional<std::string> ReplicaHash::unlike(const std::vector<Shape>& reports) const {
  const auto field = [&](size_t rank, HashField k) { return reports[rank][position_ + k]; };
  if (late_) {
    series_->agreed = field(0, kArrived);
    for (size_t r = 0; r < reports.size(); ++r)
      series_->agreed = std::min(series_->agreed, field(r, kArrived));
  }
  const std::vector<Coordinates> ranks = mesh_.everywhere();
  for (size_t r = 0; r < ranks.size(); ++r) {
    Coordinates first = ranks[r];
    for (int a = 0; a < mesh_.rank(); ++a) first[a] = (axes_ >> a & 1) != 0 ? 0 : first[a];
    const size_t twin = mesh_.position(first);
    if (field(r, kExactHash) == field(twin, kExactHash) &&
        std::abs(field(r, kRoughHash) - field(twin, kRoughHash)) <= 2 * field(r, kSlack))
      continue;
    // The calls since then would each raise again, and the next ones may be mistaken too.
    if (series_ != nullptr) *series_ = {};
    return text(rankText(mesh_, first), " and ", rankText(mesh_, ranks[r]));
  }
  return std::nullopt;
}

void ReplicaHash::finishAll() {
  const std::lock_guard lock(seriesMutex);
  for (auto& [key, series] : allSeries()) {
    if (series.sketches.empty() || !isAlive(series.mesh->axes[0].group)) continue;
    series.sketches.back().second.synchronize();
    ReplicaHash rest(*series.mesh, series.axes);
    rest.addEarlier(series, std::ssize(series.sketches));
    series.arrived = series.agreed = 0;
    Shape report;
    rest.appendTo(report);
    if (const auto ranks = rest.unlike(fromAllRanks(report, rest.mesh_)))
      refuse(series.name, " differed between ranks ", *ranks,
             " in a recent call, so the model has learnt from a mixture. Give those ranks the same data.");
  }
}

void requireAlike(at::TensorList tensors, const Likeness& likeness, std::string_view remedy) {
  const traffic::Diversion unlogged;
  ReplicaHash hash(tensors, likeness);
  Shape report{0};
  if (likeness.axes == ~0U)
    for (const Tensor& tensor : tensors) report[0] = static_cast<int64_t>(mixed(report[0], tensor.numel()));
  hash.appendTo(report);
  const std::vector<Shape> reports = fromAllRanks(report, likeness.mesh);
  if (const auto ranks = hash.unlike(reports))
    refuse(likeness.name, hash.isLate() ? " has lately differed" : " differs", " between ranks ", *ranks,
           ". ", remedy);
  if (std::ranges::any_of(reports, [&](const Shape& other) { return other[0] != report[0]; }))
    refuse(likeness.name, " differs in size between ranks. ", remedy);
}

Tensor sampleOf(const Tensor& tensor) {
  constexpr int64_t kMostSampled = 4096;
  const Aside aside;
  // A rank whose piece is empty must take part in the comparison too.
  const bool isEmpty = tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.numel() == 0;
  if (!(hasPlainMemory(tensor) || isEmpty) || streams::isCapturing(tensor.device())) return {};
  Tensor sample = tensor;
  while (sample.numel() > kMostSampled) {
    const at::IntArrayRef sizes = sample.sizes();
    const int64_t dim = std::ranges::max_element(sizes) - sizes.begin();
    sample =
        sample.slice(dim, 0, sample.size(dim), std::min<int64_t>(ceilDiv(sample.numel(), kMostSampled), 8));
  }
  return sample.clone();
}

unsigned replicatedAxes(const Layout& layout) {
  unsigned axes = 0;
  for (int a = 0; a < layout.mesh().rank(); ++a)
    if (layout[a].isWhole() && layout.mesh().axes[a].size > 1) axes |= 1U << a;
  return axes;
}

int64_t hashNow(const Tensor& tensor) {
  const Aside aside;
  if (!hasPlainMemory(tensor)) return 0;
  return tensor.is_cpu() ? checksum(tensor) : hashOnDevice(tensor).item<int64_t>();
}

}  // namespace shardwright
