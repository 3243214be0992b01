#include "plugin/training/captured_memory.h"

#include <mutex>
#include <unordered_map>

#include "plugin/layout/error.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::replays {
namespace {

// What the operators of the open capture have taken. A weak pointer keeps an address from being used again.
std::mutex usedMutex;
auto* const used = new std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

const c10::Storage& memoryOf(const Tensor& tensor) {
  return (isSharded(tensor) ? valueOf(tensor).root().unfetched() : tensor).storage();
}

std::unique_ptr<at::ObserverContext> noteOperands(const at::RecordFunction& call) {
  const std::lock_guard lock(usedMutex);
  for (const IValue& argument : call.inputs())
    forEachTensor(argument, [](const Tensor& tensor, int) {
      if (tensor.is_cpu() || !tensor.has_storage()) return;
      const c10::Storage& storage = memoryOf(tensor);
      used->try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    });
  return nullptr;
}

}  // namespace

void CapturedMemory::beginCapture() {
  observer_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(noteOperands).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

void CapturedMemory::endCapture(const std::vector<Tensor>& parameters) {
  if (observer_) at::removeCallback(*std::exchange(observer_, {}));
  const std::lock_guard lock(usedMutex);
  places_.clear();
  for (const Tensor& parameter : parameters) {
    if (!isSharded(parameter)) continue;
    if (const auto found = used->find(memoryOf(parameter).unsafeGetStorageImpl()); found != used->end())
      places_.push_back({decltype(Place::parameter)(parameter.getIntrusivePtr()), found->second});
  }
  used->clear();
}

void CapturedMemory::requireUnmoved() const {
  for (const Place& place : places_) {
    const auto alive = place.parameter.lock();
    if (place.storage.expired() ||
        (alive && memoryOf(Tensor(alive)).unsafeGetStorageImpl() != place.storage._unsafe_get_target()))
      refuse(
          "this CUDA graph uses parameters that have moved or gone since its capture, as they do under "
          "sw.replan and when sw.compile lays them out. Capture it again.");
  }
}

}  // namespace shardwright::replays
