#include "plugin/training/graph_replays.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <torch/custom_class.h>

#include <mutex>

#include "plugin/comm/agree.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/tensor.h"
#include "plugin/training/captured_memory.h"
#include "plugin/training/replayed_inputs.h"
#include "plugin/training/shared_random.h"

namespace shardwright::replays {
namespace {

struct Eras {
  std::mutex mutex;
  uint64_t count = 0, calls = 0;
  int openCalls = 0;
  bool capturing = false;
} eras;

// What a graph's capture has shown of its random numbers.
struct Draws {
  std::vector<const Mesh*> meshes;
  /// Whether it draws numbers that the ranks share, and numbers of this rank's own.
  bool shared = false, own = false;
};

struct ViewCopy {
  c10::weak_intrusive_ptr<Value> root;
  /// The root's address, which stays when the root goes.
  const Value* address;
  /// The number of the capture that has made the view, or 0.
  uint64_t capture;
};

struct Captures {
  std::mutex mutex;
  /// Captures are numbered from 1. `open` is 0 outside one.
  uint64_t count = 0, open = 0;
  Draws draws;
  Replicas replicas;
  std::vector<ViewCopy> copies;
  size_t pruneAt = 0;
};

Captures& captures() {
  static auto* const all = new Captures;
  return *all;
}

void outdateCopies(uint64_t butOf) {
  const std::lock_guard lock(captures().mutex);
  std::erase_if(captures().copies, [&](const ViewCopy& copy) {
    const ValuePtr root = copy.root.lock();
    if (root && copy.capture != butOf) ++root->record().buffers;
    return !root || copy.capture != butOf;
  });
}

std::unique_ptr<at::ObserverContext> noteDraw(const at::RecordFunction& call) {
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  // A composite, such as dropout, draws through another operator if at all.
  if (!op || !op->hasTag(at::Tag::nondeterministic_seeded) || name->name.ends_with("_backward") ||
      op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
    return nullptr;
  const auto arguments = call.inputs();
  const std::optional<int> rate = op->schema().argumentIndexWithName("dropout_p");
  if (arguments.empty() || !arguments[0].isTensor() || arguments[0].toTensor().is_cpu() ||
      (rate && arguments[*rate].toDouble() == 0))
    return nullptr;
  // Below a sharded tensor's operator, the same one comes again on the piece.
  if (isSharded(arguments[0].toTensor())) return nullptr;
  const bool shared = SharedRandom::isOpen();
  const std::lock_guard lock(captures().mutex);
  (shared ? captures().draws.shared : captures().draws.own) = true;
  return nullptr;
}

// Follows one CUDA graph. Its owner calls these around the graph's own methods.
class GraphWatch final : public torch::CustomClassHolder {
 public:
  ~GraphWatch() override {
    if (inputs_) inputs_->release();
  }

  void beforeCapture(at::Device device) {
    if (inputs_) inputs_->release();
    inputs_ = std::make_shared<ReplayedInputs>(device);
  }

  void beginCapture() {
    {
      const std::lock_guard lock(captures().mutex);
      number_ = captures().open = ++captures().count;
      captures().draws = {};
    }
    outdateCopies(number_);
    memory_.beginCapture();
    observer_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(noteDraw).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  }

  void endCapture(const std::vector<Tensor>& parameters) {
    memory_.endCapture(parameters);
    if (observer_) at::removeCallback(*std::exchange(observer_, {}));
    outdateCopies(number_);
    std::unique_lock lock(captures().mutex);
    captures().open = 0;
    draws_ = std::exchange(captures().draws, {});
    if (draws_.own && !draws_.shared) draws_.meshes.clear();
    Replicas replicas = std::exchange(captures().replicas, {});
    lock.unlock();
    if (inputs_) inputs_->sumUp(std::move(replicas));
  }

  // A replay draws from the state that the generator has then.
  void beforeReplay() {
    memory_.requireUnmoved();
    if (draws_.meshes.empty()) return;
    const traffic::Cause cause("shardwright::shared_random");
    for (const Mesh* mesh : draws_.meshes) {
      if (draws_.own && !ranksAgree(generatorDigest(), *mesh))
        refuse(
            "this CUDA graph draws random numbers both for a parallelized model and for each rank alone, "
            "but the ranks' GPUs have different seeds. Seed them alike, or draw each rank's own numbers "
            "outside the graph.");
      scopes_.push_back(std::make_unique<SharedRandom>(*mesh));
    }
    before_ = generatorDigest();
  }

  void afterReplay(bool ran) {
    // A kernel may draw without an operator that says so. Only a replay shows that none does.
    if (ran && !draws_.meshes.empty() && !draws_.shared && generatorDigest() == before_)
      draws_.meshes.clear();
    while (!scopes_.empty()) scopes_.pop_back();
    outdateCopies(number_);
    if (ran && inputs_) inputs_->afterReplay();
  }

 private:
  int64_t generatorDigest() const {
    at::Generator generator =
        at::globalContext().defaultGenerator(at::Device(draws_.meshes[0]->axes[0].device));
    const std::lock_guard lock(generator.mutex());
    return checksum(generator.get_state());
  }

  /// No view has this one, which a graph keeps if its capture went unseen.
  uint64_t number_ = UINT64_MAX;
  std::optional<at::CallbackHandle> observer_;
  Draws draws_;
  CapturedMemory memory_;
  std::shared_ptr<ReplayedInputs> inputs_;
  std::vector<std::unique_ptr<SharedRandom>> scopes_;
  int64_t before_ = 0;
};

}  // namespace

uint64_t era(c10::Device device) {
  const bool capturing = streams::isCapturing(device);
  if (!streams::hasCaptured()) return 0;
  const std::lock_guard lock(eras.mutex);
  if (capturing != eras.capturing || (!inBackward() && eras.openCalls == 0)) ++eras.count;
  eras.capturing = capturing;
  return eras.count;
}

void beginCall() {
  const std::lock_guard lock(eras.mutex);
  if (eras.openCalls++ > 0) return;
  ++eras.count;
  ++eras.calls;
}

void endCall() {
  const std::lock_guard lock(eras.mutex);
  --eras.openCalls;
}

void noteCopy(Value& root, bool isNew) {
  Captures& all = captures();
  const std::lock_guard lock(all.mutex);
  if (all.copies.size() >= all.pruneAt) {
    // A root needs one entry, however many of its views come and go.
    std::erase_if(all.copies, [](const ViewCopy& copy) { return copy.root.expired(); });
    const auto key = [](const ViewCopy& copy) { return std::pair(copy.address, copy.capture); };
    std::ranges::sort(all.copies, {}, key);
    all.copies.erase(std::ranges::unique(all.copies, {}, key).begin(), all.copies.end());
    all.pruneAt = 2 * all.copies.size() + 64;
  }
  all.copies.push_back({c10::weak_intrusive_ptr(share(root)), &root, isNew ? all.open : 0});
}

void noteSharing(const Mesh& mesh) {
  const std::lock_guard lock(captures().mutex);
  std::vector<const Mesh*>& meshes = captures().draws.meshes;
  if (captures().open != 0 && std::ranges::count(meshes, &mesh) == 0) meshes.push_back(&mesh);
}

void noteReplicas(std::vector<Tensor> tensors, const Likeness& likeness) {
  const std::lock_guard lock(captures().mutex);
  if (captures().open != 0) captures().replicas.emplace_back(std::move(tensors), likeness);
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.class_<GraphWatch>("GraphWatch")
      .def(torch::init<>())
      .def("before_capture", &GraphWatch::beforeCapture)
      .def("begin_capture", &GraphWatch::beginCapture)
      .def("end_capture", &GraphWatch::endCapture)
      .def("before_replay", &GraphWatch::beforeReplay)
      .def("after_replay", &GraphWatch::afterReplay);
}

uint64_t openCall() {
  const std::lock_guard lock(eras.mutex);
  return eras.openCalls > 0 ? eras.calls : 0;
}

}  // namespace shardwright::replays
