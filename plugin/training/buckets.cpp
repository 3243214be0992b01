#include "plugin/training/buckets.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/engine.h>

#include <mutex>

#include "plugin/comm/backends/crowding.h"
#include "plugin/training/model_calls.h"
#include "plugin/training/scatter_bucket.h"
#include "plugin/training/sum_bucket.h"

namespace shardwright {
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
    join();
    const Tensor& gradient = parameter.grad();
    latest_ = {parameter,
               isSharded(gradient) ? std::optional(valueOf(gradient).record().writes) : std::nullopt};
    latestStream_ = streams::current(parameter.device());
  }

  void catchUp() {
    const std::lock_guard lock(mutex_);
    if (task_ == torch::autograd::get_current_graph_task_id()) collectLatest();
  }

  void scatter(const ScatterBucket::Kind& kind, c10::function_ref<void(ScatterBucket&)> add) {
    const std::lock_guard lock(mutex_);
    join();
    // A block's gradients come together, so one of another block's means that no more of them will.
    const auto isOuter = [](const ScatterBucket::Kind& of) {
      return of.bundle && of.bundle->role() == Bundle::Role::Outer;
    };
    for (const auto& bucket : std::vector(filling_))
      if (bucket->hasStarted() ||
          (!isOuter(kind) && !isOuter(bucket->kind()) && bucket->kind().bundle != kind.bundle))
        send(bucket);
    auto place = std::ranges::find(filling_, kind, &ScatterBucket::kind);
    if (place == filling_.end()) place = filling_.insert(place, std::make_shared<ScatterBucket>(kind));
    const std::shared_ptr<ScatterBucket> bucket = *place;
    add(*bucket);
    if (bucket->isFull()) send(bucket);
  }

 private:
  using Delivery = ScatterBucket::Delivery;

  void join() {
    if (const int task = torch::autograd::get_current_graph_task_id(); task != task_) {
      end();
      task_ = task;
      torch::autograd::Engine::get_default_engine().queue_callback([this] {
        const std::lock_guard ending(mutex_);
        end();
      });
    }
    collectLatest();
  }

  void end() {
    collectLatest();
    for (const auto& bucket : std::vector(filling_)) send(bucket);
    receive();
    while (!open_.empty()) close(open_.begin());
    for (const std::shared_ptr<SumBucket>& bucket : std::exchange(postponed_, {})) bucket->start();
    for (const std::shared_ptr<SumBucket>& bucket : std::exchange(inGraph_, {})) bucket->finish();
    captured_ = false;
    task_ = -1;
  }

  // Only one is on its way at a time, since each holds its block's whole gradients.
  void send(const std::shared_ptr<ScatterBucket>& bucket) {
    std::erase(filling_, bucket);
    receive();
    bucket->start();
    scattering_ = bucket;
  }

  void receive() {
    const std::shared_ptr<ScatterBucket> bucket = std::exchange(scattering_, nullptr);
    if (!bucket) return;
    bucket->finish();
    streams::runOn(bucket->kind().stream, [&] {
      for (const Delivery& delivery : bucket->deliveries()) collect(delivery);
    });
  }

  void close(std::vector<std::shared_ptr<SumBucket>>::iterator place) {
    const std::shared_ptr<SumBucket> bucket = std::move(*place);
    open_.erase(place);
    if (!bucket->isLast()) return;
    isCrowded(bucket->mesh()) ? postponed_.push_back(bucket) : bucket->start();
    if (captured_) inGraph_.push_back(bucket);
  }

  // A hook runs before the addition, so each gradient is collected when the next one comes.
  void collectLatest() {
    if (latest_.parameter.defined())
      streams::runOn(latestStream_, [&] { collect(std::exchange(latest_, {})); });
  }

  void collect(const Delivery& delivery) {
    const auto& [parameter, writesBefore] = delivery;
    if (!isSharded(parameter.grad()) || parameter.grad().requires_grad()) return;
    if (writesBefore == valueOf(parameter.grad()).record().writes) return;
    if (!writesBefore) makeRoot(parameter.grad());
    Value& gradient = valueOf(parameter.grad());
    gradient.record().provenance = {valueOf(parameter).record().provenance.source, Provenance::kGradient};
    gradient.record().provenance.beginAnew(gradient.lastLayout()->mesh());
    captured_ |= streams::isCapturing(parameter.device());
    ParameterState& state = stateOf(valueOf(parameter));
    if (writesBefore) noteAccumulation(gradient.lastLayout()->mesh(), writesBefore != state.gradientWrites);
    const bool last = countPass(state, writesBefore, gradient.record().writes) || captured_;
    if (offload::inUse()) offload::enrolGradient(parameter);
    if (!gradient.isRoot() || !gradient.lastLayout()->hasPending()) return;

    const bool alone = SumBucket::isAlone(gradient);
    auto place = std::ranges::find_if(
        open_, [&](const auto& bucket) { return !alone && bucket->suits(gradient, last); });
    if (place == open_.end())
      place = open_.insert(place, std::make_shared<SumBucket>(gradient, last, state.bucketSize));
    gradient.record().bucket = *place;
    (*place)->add(gradient);
    if (alone || (*place)->isFull()) close(place);
  }

  // A gradient starts afresh when it is new, or something other than backward has written to it.
  static bool countPass(ParameterState& state, std::optional<uint64_t> writesBefore, uint64_t writes) {
    if (writesBefore != state.gradientWrites) {
      state.earlierPasses = {state.earlierPasses[1], state.passes};
      state.passes = 0;
    }
    state.gradientWrites = writes;
    ++state.passes;
    return state.passes == state.earlierPasses[0] && state.passes == state.earlierPasses[1];
  }

  std::mutex mutex_;
  int task_ = -1;
  Delivery latest_;
  streams::MaybeStream latestStream_;
  std::vector<std::shared_ptr<SumBucket>> open_;
  /// Without a spare core, a sum that runs beside backward slows it by more than the sum takes.
  std::vector<std::shared_ptr<SumBucket>> postponed_;
  /// A CUDA graph must hold its sums from start to end, since nothing here runs when it is replayed.
  bool captured_ = false;
  std::vector<std::shared_ptr<SumBucket>> inGraph_;
  std::vector<std::shared_ptr<ScatterBucket>> filling_;
  std::shared_ptr<ScatterBucket> scattering_;
};

// Readies the gradient that a parameter has for a local addition under `layout`, if that needs no message.
bool takesAddend(const Tensor& earlier, const Tensor& addend, const LayoutPtr& layout) {
  if (!isSharded(earlier) || earlier.requires_grad() || earlier.dtype() != addend.dtype() ||
      !valueOf(earlier).isRoot())
    return false;
  Value& value = valueOf(earlier);
  const Piece now = value.piece();
  if (now.layout == layout) return true;
  if (now.layout != layout->settled() || !value.isMovable()) return false;
  value.swapIn({transfer(now, layout), layout});
  return true;
}

}  // namespace

bool scatterGradient(const Tensor& parameter, const Tensor& gradient, const LayoutPtr& layout, int axis) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  if (parameter.grad().defined() && !takesAddend(parameter.grad(), gradient, layout)) return false;
  const LayoutPtr pending = layout->with(axis, Placement::pending());
  const Piece addend{obtain(gradient, pending), pending};
  Value& value = valueOf(parameter);
  BackwardPass::current().scatter(
      {stateOf(value).bundle, &layout->mesh().axes[axis], gradient.scalar_type(),
       value.record().gradientSumType, streams::current(gradient.device())},
      [&](ScatterBucket& bucket) { bucket.add(parameter, addend, layout, axis); });
  return true;
}

void expectGradient(const Tensor& parameter) {
  if (isSharded(parameter)) BackwardPass::current().expect(parameter);
}

void collectGradients() { BackwardPass::current().catchUp(); }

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
