#include "plugin/tensor/buckets.h"
#include <ATen/ops/empty.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/engine.h>

#include <mutex>

#include "plugin/comm/crowding.h"
#include "plugin/comm/group.h"
#include "plugin/comm/traffic.h"
#include "plugin/tensor/bucket_sizes.h"
#include "plugin/tensor/heap.h"
#include "plugin/tensor/parameter.h"

namespace shardwright {

class Bucket {
 public:
  Bucket(Value& first, bool last)
      : options_(first.piece().data.options()),
        mesh_(&first.lastLayout()->mesh()),
        axes_(pendingAxes(first)),
        sumType_(first.record().sumType),
        last_(last) {}

  bool suits(Value& value, bool last) const {
    const Tensor& data = value.piece().data;
    return &value.lastLayout()->mesh() == mesh_ && pendingAxes(value) == axes_ &&
           data.dtype() == options_.dtype() && data.device() == options_.device() &&
           value.record().sumType == sumType_ && last == last_;
  }
  const Mesh& mesh() const { return *mesh_; }
  bool isLast() const { return last_; }
  bool isFull() const { return nominalBytes_ >= kBucketBytes; }
  static bool isAlone(Value& value) { return travelsAlone(nominalBytes(value), value.piece().data.is_cpu()); }

  void add(Value& value) {
    members_.push_back({c10::weak_intrusive_ptr<Value>(share(value)), value.lastLayout()});
    nominalBytes_ += nominalBytes(value);
  }

  // The members become parts of one buffer, and must not be read before finish().
  void start() {
    if (members_.empty()) return;
    const traffic::Cause cause("gradient");
    const std::vector<Member> members = std::exchange(members_, {});
    int64_t total = 0;
    for (const Member& member : members) total += product(member.layout->localShape());
    const c10::InferenceMode ordinary(false);
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    sum_ = members.size() == 1 ? unsharedMemory(members[0]) : Tensor();
    if (!sum_.defined()) sum_ = at::empty({total}, options_);
    int64_t done = 0;
    for (const Member& member : members) {
      const Shape& shape = member.layout->localShape();
      const Tensor part = sum_.narrow(0, done, product(shape));
      done += part.numel();
      // One that is gone keeps its place, as another rank may still have it.
      const ValuePtr value = member.value.lock();
      const bool ours = value && value->record().bucket.get() == this;
      if (!ours || value->lastLayout() != member.layout) {
        part.zero_();
        if (ours) value->record().bucket = nullptr;
        continue;
      }
      const Tensor piece = part.as_strided(shape, denseStrides(shape, value->strides()));
      if (!piece.is_alias_of(value->piece().data)) piece.copy_(value->piece().data);
      value->swap({piece, member.layout->settled()});
      value->record().arriving = true;
    }
    launch();
  }

  void finish() {
    flight_.wait();
    if (wire_.defined() && !wire_.is_same(sum_)) sum_.copy_(wire_);
    wire_ = sum_ = Tensor();
  }

 private:
  struct Member {
    c10::weak_intrusive_ptr<Value> value;
    LayoutPtr layout;
  };

  // An even share, since pieces may differ in size and all ranks must fill their buckets alike.
  static double nominalBytes(Value& value) {
    const Layout& layout = *value.lastLayout();
    size_t bytes = layout.numel() * value.piece().data.itemsize();
    for (int a = 0; a < layout.mesh().rank(); ++a)
      bytes /= layout[a].isSplit() ? layout.mesh().axes[a].size : 1;
    return static_cast<double>(bytes);
  }

  // The member's piece as a flat tensor, if nobody else could see it change.
  Tensor unsharedMemory(const Member& member) const {
    const ValuePtr value = member.value.lock();
    if (!value || value->record().bucket.get() != this || value->lastLayout() != member.layout) return {};
    const Tensor& data = value->piece().data;
    const bool unshared = data.use_count() == 1 && data.storage().use_count() == 1 && !data.is_conj() &&
                          !data.is_neg() && !data.is_inference() &&
                          hasStrides(data, denseStrides(data.sizes(), value->strides()));
    return unshared ? data.as_strided({data.numel()}, {1}) : Tensor();
  }

  static std::vector<const Axis*> pendingAxes(Value& value) {
    const Layout& layout = *value.lastLayout();
    std::vector<const Axis*> axes;
    for (int a = 0; a < layout.mesh().rank(); ++a)
      if (layout[a].isPending() && layout.mesh().axes[a].size > 1) axes.push_back(&layout.mesh().axes[a]);
    return axes;
  }

  // Only a sum that is one call of the backend can run by itself; half precision summed in float32 is not.
  void launch() {
    const at::ScalarType dtype = sumType_.value_or(sum_.scalar_type());
    const bool direct = Group::canSum(dtype) && sum_.is_floating_point() && sum_.numel() > 0 &&
                        (sumType_ || !at::isReducedFloatingType(dtype));
    wire_ = sum_;
    for (const Axis* axis : axes_) {
      if (direct && axis == axes_.back() && sum_.device().type() == at::Device(axis->device).type()) {
        wire_ = wire_.to(dtype);
        flight_.start([&] { Group(*axis).allReduce(wire_); });
      } else {
        wire_ = sumAcross(wire_, *axis, sumType_);
      }
    }
  }

  at::TensorOptions options_;
  const Mesh* mesh_;
  std::vector<const Axis*> axes_;
  SumType sumType_;
  /// The members' gradients are expected to be complete.
  bool last_;
  std::vector<Member> members_;
  double nominalBytes_ = 0;
  Tensor sum_, wire_;
  InFlight flight_;
};

namespace {

// Autograd keeps a view, such as a transposed product, as the gradient. Only a root can change its layout.
void makeRoot(const Tensor& gradient) {
  if (valueOf(gradient).isRoot()) return;
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const Tensor root = wrap(pieceOf(gradient), layoutOf(gradient), gradient.strides());
  valueOf(root).record().sumType = valueOf(gradient).record().sumType;
  rebind(gradient, root);
}

// What the running backward pass has left to do.
class BackwardPass {
 public:
  static BackwardPass& current() {
    static auto* const pass = new BackwardPass;
    return *pass;
  }

  void expect(const Tensor& parameter) {
    const std::lock_guard lock(mutex_);
    if (const int task = torch::autograd::get_current_graph_task_id(); task != task_) {
      end();
      task_ = task;
      torch::autograd::Engine::get_default_engine().queue_callback([this] {
        const std::lock_guard ending(mutex_);
        end();
      });
    }
    // A hook runs before the addition, so each gradient is collected when the next one comes.
    collect();
    latest_ = parameter;
    const Tensor& gradient = parameter.grad();
    writesBefore_ = isSharded(gradient) ? std::optional(valueOf(gradient).record().writes) : std::nullopt;
  }

 private:
  void end() {
    collect();
    while (!open_.empty()) close(open_.begin());
    for (const std::shared_ptr<Bucket>& bucket : std::exchange(postponed_, {})) bucket->start();
    keepRoomInHeap(std::exchange(hostBytes_, 0));
    task_ = -1;
  }

  void close(std::vector<std::shared_ptr<Bucket>>::iterator place) {
    const std::shared_ptr<Bucket> bucket = std::move(*place);
    open_.erase(place);
    if (!bucket->isLast()) return;
    isCrowded(bucket->mesh()) ? postponed_.push_back(bucket) : bucket->start();
  }

  void collect() {
    const Tensor parameter = std::exchange(latest_, Tensor());
    if (!parameter.defined() || !isSharded(parameter.grad()) || parameter.grad().requires_grad()) return;
    if (writesBefore_ == valueOf(parameter.grad()).record().writes) return;
    if (!writesBefore_) makeRoot(parameter.grad());
    Value& gradient = valueOf(parameter.grad());
    const bool last = countPass(stateOf(valueOf(parameter)), gradient.record().writes);
    if (parameter.is_cpu()) hostBytes_ += product(gradient.lastLayout()->localShape()) * parameter.itemsize();
    if (!gradient.isRoot() || !gradient.lastLayout()->hasPending()) return;

    const bool alone = Bucket::isAlone(gradient);
    auto place = std::ranges::find_if(
        open_, [&](const auto& bucket) { return !alone && bucket->suits(gradient, last); });
    if (place == open_.end()) place = open_.insert(place, std::make_shared<Bucket>(gradient, last));
    (*place)->add(gradient);
    gradient.record().bucket = *place;
    if (alone || (*place)->isFull()) close(place);
  }

  // A gradient starts afresh when it is new, or something other than backward has written to it.
  bool countPass(ParameterState& state, uint64_t writes) const {
    if (!writesBefore_ || *writesBefore_ != state.gradientWrites) {
      state.earlierPasses = {state.earlierPasses[1], state.passes};
      state.passes = 0;
    }
    state.gradientWrites = writes;
    ++state.passes;
    return state.passes == state.earlierPasses[0] && state.passes == state.earlierPasses[1];
  }

  std::mutex mutex_;
  int task_ = -1;
  Tensor latest_;
  std::optional<uint64_t> writesBefore_;
  size_t hostBytes_ = 0;
  std::vector<std::shared_ptr<Bucket>> open_;
  /// Without a spare core, a sum that runs beside backward slows it by more than the sum takes.
  std::vector<std::shared_ptr<Bucket>> postponed_;
};

}  // namespace

void expectGradient(const Tensor& parameter) {
  if (isSharded(parameter)) BackwardPass::current().expect(parameter);
}

void sumBucket(Value& root) {
  // During backward the bucket may still be filling.
  if (const std::shared_ptr<Bucket> bucket = root.record().bucket; bucket && !inBackward()) bucket->start();
}

void Value::awaitSum() {
  Record& shared = record();
  shared.arriving = false;
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  std::exchange(shared.bucket, nullptr)->finish();
}

}  // namespace shardwright
