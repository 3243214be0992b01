#include "plugin/offload/pools.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>

#include "plugin/layout/error.h"
#include "plugin/offload/residence.h"
#include "plugin/operators.h"
#include "plugin/tensor/tensor.h"

namespace shardwright {
namespace offload {
namespace {

constexpr std::array<std::string_view, 4> kPoolNames{"parameters", "gradients", "optimizer", "activations"};

struct Lists {
  /// All members, as they joined; and those that are here, the one used last at the back.
  std::list<Residence*> order, window;
};

struct Pools {
  /// Looking at a view may drop the last reference to its root.
  std::recursive_mutex mutex;
  std::array<Lists, kPoolNames.size()> lists;
  std::list<Departure> departures;
  /// Of the activations' copies. PyTorch keeps the pinned memory that is freed, so it has the peak still.
  struct {
    size_t now = 0, peak = 0, most = SIZE_MAX;
  } pinned;

  Lists& of(const Residence& member) { return lists.at(static_cast<size_t>(member.pool)); }

  void moveToBack(Residence& member) {
    std::list<Residence*>& window = of(member).window;
    if (!member.inWindow) member.inWindow = window.insert(window.end(), &member);
    window.splice(window.end(), window, *member.inWindow);
  }

  void makeRoom(Residence& member) {
    if (pinned.now + member.pinnedBytes() > pinned.most)
      refuse(
          "offload=\"activations\" needs more than the ", pinned.most >> 20,
          " MiB of host memory that each rank can have. Use a smaller batch, recompute some blocks, or take "
          "\"activations\" out of offload=.");
    pinned.now += member.counted = member.pinnedBytes();
    pinned.peak = std::max(pinned.peak, pinned.now);
  }

  void evict(Residence& member) {
    if (member.inWindow) of(member).window.erase(*std::exchange(member.inWindow, std::nullopt));
    if (member.pool == Pool::Activations && member.counted == 0) makeRoom(member);
    member.evict(departures);
    if (departures.size() > kMostDepartures) departures.pop_front();
  }

  // Backward meets parameters and activations in reverse. Gradients have joined in backward's order.
  void fetchAfter(const Residence& member) {
    if (member.pool == Pool::Activations && !inBackward()) return;
    const std::list<Residence*>& order = of(member).order;
    const bool backwards = (member.pool == Pool::Gradients) != inBackward();
    auto place = member.inOrder;
    for (size_t k = 0; k < windowOf(member.pool).ahead; ++k) {
      if (backwards ? place-- == order.begin() : ++place == order.end()) return;
      (*place)->fetch();
      moveToBack(**place);
    }
  }
};

Pools& pools() {
  static auto* const all = new Pools;
  return *all;
}

Pool poolNamed(const std::string& name) {
  const auto* found = std::ranges::find(kPoolNames, name);
  if (found == kPoolNames.end())
    refuse("'", name, "' cannot be offloaded. Use parameters, optimizer or activations.");
  return static_cast<Pool>(found - kPoolNames.begin());
}

void flush() {
  Pools& all = pools();
  const std::lock_guard lock(all.mutex);
  for (const Pool pool : {Pool::Parameters, Pool::Gradients, Pool::Optimizer})
    for (Residence* member : all.lists.at(static_cast<size_t>(pool)).order) all.evict(*member);
  all.departures.clear();
}

}  // namespace

std::atomic<bool> detail::used{false};

void enrol(const Tensor& tensor, Pool pool) {
  if (!isSharded(tensor) || tensor.is_cpu() || tensor.is_meta()) return;
  Value& value = valueOf(tensor);
  if (!value.isRoot() || value.record().residence || tensor.numel() * tensor.element_size() < kLeastBytes)
    return;
  value.piece();
  detail::used = true;
  Pools& all = pools();
  const std::lock_guard lock(all.mutex);
  Residence& member = *(value.record().residence = std::make_shared<Residence>(value, pool));
  member.inOrder = all.of(member).order.insert(all.of(member).order.end(), &member);
  all.moveToBack(member);
  trim();
}

void enrolGradient(const Tensor& parameter) {
  Value& value = valueOf(parameter.grad());
  if (parameter.is_cpu() || !value.isRoot() || value.record().residence) return;
  // Gradients that were scattered together share a buffer, which even the smallest of them would keep.
  if (const Piece& piece = value.piece();
      !piece.layout->hasPending() && piece.data.storage().use_count() > 1) {
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    value.swapIn({copyInOrder(piece.data, value.strides()), piece.layout});
  }
  if (poolOf(parameter) == Pool::Parameters) enrol(parameter.grad(), Pool::Gradients);
}

std::optional<Pool> poolOf(const Tensor& tensor) {
  const Residence* member = isSharded(tensor) ? valueOf(tensor).record().residence.get() : nullptr;
  return member != nullptr ? std::optional(member->pool) : std::nullopt;
}

void noteView(const ValuePtr& view) {
  const std::lock_guard lock(pools().mutex);
  view->record().residence->noteView(view);
}

void touch(Value& root) {
  Pools& all = pools();
  const std::lock_guard lock(all.mutex);
  Residence& member = *root.record().residence;
  member.use(/*mayWrite=*/!InOperator::isOpen());
  if (member.inWindow && all.of(member).window.back() == &member) return;
  all.fetchAfter(member);
  all.moveToBack(member);
  trim();
}

void trim() {
  if (InOperator::isOpen()) return;
  Pools& all = pools();
  const std::lock_guard lock(all.mutex);
  for (size_t pool = 0; pool < all.lists.size(); ++pool) {
    const std::list<Residence*>& window = all.lists.at(pool).window;
    while (window.size() > windowOf(static_cast<Pool>(pool)).size()) all.evict(*window.front());
  }
}

std::optional<Pool>& poolOfResults() {
  thread_local std::optional<Pool> pool;
  return pool;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("offload(Tensor[] tensors, str pool) -> ()"),
        [](at::TensorList tensors, const std::string& pool) {
          for (const Tensor& tensor : tensors) enrol(tensor, poolNamed(pool));
        });
  m.def(conservative("offload_results(str pool) -> str"), [](const std::string& pool) {
    if (!pool.empty()) detail::used = true;
    const auto before =
        std::exchange(poolOfResults(), pool.empty() ? std::nullopt : std::optional(poolNamed(pool)));
    return std::string(before ? kPoolNames.at(static_cast<size_t>(*before)) : "");
  });
  m.def(conservative("allow_activations(int bytes) -> ()"), [](int64_t bytes) {
    const std::lock_guard lock(pools().mutex);
    pools().pinned.most = pools().pinned.peak + bytes;
  });
  m.def(conservative("flush_offloaded() -> ()"), flush);
}

}  // namespace offload

Residence::~Residence() {
  offload::Pools& all = offload::pools();
  const std::lock_guard lock(all.mutex);
  all.pinned.now -= counted;
  all.of(*this).order.erase(inOrder);
  if (inWindow) all.of(*this).window.erase(*inWindow);
  awaitArrival();
}

}  // namespace shardwright
