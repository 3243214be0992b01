#include "plugin/training/bundle.h"

#include <torch/csrc/autograd/engine.h>

#include <mutex>

#include "plugin/tensor/tensor.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {
namespace {

struct Usage {
  std::mutex mutex;
  std::shared_ptr<Bundle> latest;
  bool backward = false;
  /// Those whose copies outlast a use.
  std::shared_ptr<Bundle> block;
  std::vector<std::weak_ptr<Bundle>> outers;
  /// The blocks that have been fetched ahead, and may not be used after all.
  std::vector<std::weak_ptr<Bundle>> ahead;
  int task = -1;
};

Usage& usage() {
  static auto* const all = new Usage;
  return *all;
}

}  // namespace

// Casting a parameter before its gather gives what casting it afterwards would.
at::ScalarType travelTypeOf(Value& root, at::ScalarType own, at::ScalarType wanted) {
  if (!at::isFloatingType(own)) return own;
  return root.record().gatherType.value_or(c10::elementSize(wanted) < c10::elementSize(own) ? wanted : own);
}

int soleAxis(const Layout& from, const Layout& to) {
  int found = -1;
  for (int a = 0; a < from.mesh().rank(); ++a) {
    if (from[a] == to[a] || from.mesh().axes[a].size == 1) continue;
    if (found >= 0) return -1;
    found = a;
  }
  return found;
}

Parcel parcelOf(const Layout& split, const Layout& whole, int axis, at::ScalarType dtype) {
  return {whole.localShape(), split[axis].dim, split.parts(axis), dtype};
}

void ParameterState::leaveBundle() {
  if (const std::shared_ptr<Bundle> left = std::exchange(bundle, nullptr)) left->leave();
}

std::shared_ptr<Bundle> Bundle::form(const std::vector<Seat>& seats, Role role) {
  Value& first = *seats[0].root;
  std::shared_ptr<Bundle> bundle(new Bundle(role, first.piece().data.device()));
  const int axis = soleAxis(*first.lastLayout(), *seats[0].layout);
  bundle->kept_ = stateOf(first).keepsCopy;
  for (const auto& [root, layout] : seats) {
    const at::ScalarType own = root->piece().data.scalar_type(), dtype = travelTypeOf(*root, own, own);
    bundle->members_.push_back(
        {c10::weak_intrusive_ptr<Value>(share(*root)), root->lastLayout(), layout, own});
    bundle->parcels_.push_back(axis >= 0 ? parcelOf(*root->lastLayout(), *layout, axis, dtype)
                                         : Parcel{.dtype = dtype});
    ParameterState& state = stateOf(*root);
    state.leaveBundle();
    state.bundle = bundle;
    state.seat = bundle->living_++;
  }
  if (axis < 0) return bundle;
  const Axis& along = first.lastLayout()->mesh().axes[axis];
  if (along.backend.bundles || bundle->parcels_[0].isEven(along.size)) bundle->axis_ = axis;
  return bundle;
}

bool Bundle::isSeated(const Seat& seat) {
  const ParameterState& state = stateOf(*seat.root);
  return state.bundle && state.bundle->kept_ == state.keepsCopy && state.bundle->rootAt(state.seat) &&
         state.bundle->members_[state.seat].to == seat.layout;
}

void Bundle::chain(const std::vector<std::shared_ptr<Bundle>>& bundles) {
  std::shared_ptr<Bundle> block;
  for (size_t k = 0; k < bundles.size(); ++k) {
    if (k > 0) bundles[k - 1]->successors_[0] = {bundles[k], true};
    if (bundles[k]->role_ != Role::Block) continue;
    if (block) bundles[k]->successors_[1] = {block, true};
    block = bundles[k];
  }
}

ValuePtr Bundle::rootAt(size_t seat) const {
  ValuePtr root = members_[seat].root.lock();
  const bool seated =
      root && stateOf(*root).bundle.get() == this && root->lastLayout() == members_[seat].from;
  return seated ? root : ValuePtr();
}

void Bundle::start(uint64_t era) {
  era_ = era;
  std::vector<Tensor> parts(members_.size());
  for (size_t k = 0; k < members_.size(); ++k) {
    Member& member = members_[k];
    if (const SumType needed = std::exchange(member.needed, {})) parcels_[k].dtype = *needed;
    const ValuePtr root = rootAt(k);
    if (root) root->noteFreshGather();
    member.stamp = root ? std::optional(root->record().stamp()) : std::nullopt;
    if (root) parts[k] = root->piece().data;
  }
  followedBy_ = stream_ = streams::current(device_);
  if (Member& first = members_[0]; axis_ < 0) {
    first.whole = transfer({parts[0].to(parcels_[0].dtype), first.from}, first.to);
    state_ = State::Here;
    return;
  }
  flight_.start(
      [&] { message_ = gatherParcels(parts, parcels_, members_[0].from->mesh().axes[axis_], device_); });
  state_ = State::Travelling;
  if (living_ == 0) arrive();
}

void Bundle::arrive() {
  if (state_ != State::Travelling) return;
  streams::runOn(stream_, [&] {
    flight_.wait();
    if (living_ == 0) return;
    std::vector<Tensor> wholes = openParcels(message_, parcels_, members_[0].from->mesh().axes[axis_].size);
    for (size_t k = 0; k < wholes.size(); ++k) members_[k].whole = std::move(wholes[k]);
  });
  message_.reset();
  // Another rank may still hold its copy, and must not be alone in skipping the next gather.
  if (living_ > 0) state_ = State::Here;
}

void Bundle::drop() {
  if (std::exchange(state_, State::Absent) == State::Absent) return;
  flight_ = {};
  message_.reset();
  for (Member& member : members_) member.whole.reset();
}

void Bundle::noteWrite() {
  written_ = true;
  streams::isCapturing(device_);  // A graph may hold an optimizer's step alone, and this notices it.
  drop();
}

// The caller holds the lock.
void Bundle::recallAhead() {
  for (const auto& fetched : std::exchange(usage().ahead, {}))
    if (const auto held = fetched.lock(); held && held->state_ == State::Travelling)
      held->kept_ ? held->arrive() : held->drop();
}

void Bundle::endCall() {
  Usage& all = usage();
  const std::lock_guard lock(all.mutex);
  if (inBackward()) return;
  recallAhead();
  if (!all.latest) return;
  all.latest->successors_[0] = {};
  all.latest = nullptr;
}

void Bundle::leave() {
  if (--living_ > 0) return;
  const State shared = state_;
  drop();
  state_ = shared;
  successors_ = {};
}

// Notes that this bundle's turn has come, and returns the one to fetch ahead.
std::shared_ptr<Bundle> Bundle::enter() {
  Usage& all = usage();
  const std::lock_guard lock(all.mutex);
  const bool backward = inBackward();
  if (const int task = torch::autograd::get_current_graph_task_id();
      role_ != Role::Single && task >= 0 && std::exchange(all.task, task) != task) {
    torch::autograd::Engine::get_default_engine().queue_callback([&all] {
      const std::lock_guard ending(all.mutex);
      recallAhead();
      if (const auto block = std::exchange(all.block, nullptr)) block->drop();
      for (const auto& outer : std::exchange(all.outers, {}))
        if (const auto held = outer.lock()) held->drop();
    });
  }
  if (role_ == Role::Outer && state_ == State::Here) return nullptr;

  const std::shared_ptr<Bundle> self = shared_from_this();
  if (role_ == Role::Outer && !kept_) {
    std::erase_if(all.outers, [&](const auto& outer) { return outer.expired() || outer.lock() == self; });
    all.outers.push_back(self);
  }
  if (role_ == Role::Block && !kept_)
    if (const auto before = std::exchange(all.block, self); before && before != self) before->drop();
  const bool turned = all.backward != backward;
  if (all.latest == self && !turned && !written_) return nullptr;
  if (all.latest && all.latest->living_ > 0) {
    // An optimizer's step or a change of direction breaks the order.
    Successor& next = all.latest->successors_[static_cast<int>(all.backward)];
    next = turned || all.latest->written_ ? Successor{} : Successor{self, next.bundle == self};
  }
  all.latest = self;
  all.backward = backward;
  written_ = false;
  const Successor& next = successors_[static_cast<int>(backward)];
  if (!next.confirmed) return nullptr;
  if (std::ranges::count(all.ahead, next.bundle, &std::weak_ptr<Bundle>::lock) == 0 && role_ != Role::Single)
    all.ahead.push_back(next.bundle);
  return next.bundle;
}

Tensor Bundle::whole(size_t seat, at::ScalarType dtype) {
  Member& member = members_[seat];
  const ValuePtr root = rootAt(seat);
  const at::ScalarType exact = travelTypeOf(*root, member.own, member.own),
                       wanted = travelTypeOf(*root, member.own, dtype);
  const uint64_t era = replays::era(device_);
  if (state_ != State::Absent && (member.stamp != root->record().stamp() || era_ != era)) drop();
  if (state_ != State::Absent && parcels_[seat].dtype != wanted && parcels_[seat].dtype != exact) {
    // Autocast has changed, so the others would not do either.
    drop();
    for (size_t k = 0; k < members_.size(); ++k)
      if (parcels_[k].dtype == parcels_[seat].dtype && members_[k].own == member.own)
        members_[k].needed = exact;
  }
  const std::shared_ptr<Bundle> next = enter();
  if (state_ == State::Absent) {
    member.needed = wanted;
    start(era);
  }
  member.needed = !member.needed || member.needed == wanted ? wanted : exact;
  arrive();
  // Nothing is fetched ahead where each moment is an era of its own.
  if (next && next->axis_ >= 0 && (era == 0 || replays::era(device_) == era)) {
    if (next->era_ != era) next->drop();
    if (next->state_ == State::Absent) next->start(era);
  }

  Tensor result = member.whole;
  if (const auto now = streams::severalInUse() ? streams::current(device_) : stream_; now != stream_) {
    if (std::exchange(followedBy_, now) != now) streams::follow(stream_);
    streams::noteUse(result);
  }
  if (role_ == Role::Single && !kept_) drop();
  return result;
}

}  // namespace shardwright
