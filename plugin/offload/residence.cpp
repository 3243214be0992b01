#include "plugin/offload/residence.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

#include "plugin/comm/recording.h"
#include "plugin/layout/error.h"

namespace shardwright {
namespace {

// These copies are none of the program's operators, so no mode or graph may see them.
struct UnseenCopy {
  Unrecorded unrecorded;
  c10::impl::ExcludeDispatchKeyGuard noModes{c10::python_ks};
  c10::InferenceMode ordinary{false};
  at::AutoDispatchBelowADInplaceOrView belowAutograd;
};

c10::Stream copyStream(at::Device device, bool toHost) {
  static auto* const streams = new std::map<std::pair<c10::DeviceIndex, bool>, c10::Stream>;
  const std::pair key(device.index(), toHost);
  if (!streams->contains(key))
    streams->emplace(key, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  return streams->at(key);
}

std::shared_ptr<c10::Event> markOn(const c10::Stream& stream) {
  auto event = std::make_shared<c10::Event>(stream.device_type());
  event->record(stream);
  return event;
}

// Runs after all that `user` has been given so far. Returns its end.
std::shared_ptr<c10::Event> copyBeside(const c10::Stream& user, const Tensor& target, const Tensor& source,
                                       const std::shared_ptr<c10::Event>& after) {
  const c10::Stream stream = copyStream(user.device(), target.is_cpu());
  markOn(user)->block(stream);
  if (after) after->block(stream);
  const c10::StreamGuard beside(stream);
  target.copy_(source, /*non_blocking=*/true);
  return markOn(stream);
}

Tensor wholeStorageOf(const Tensor& buffer) {
  return at::empty({0}, buffer.options().dtype(at::kByte)).set_(buffer.storage());
}

}  // namespace

Departure::~Departure() {
  if (copied_) copied_->block(user_);
  c10::impl::VirtualGuardImpl(user_.device_type()).recordDataPtrOnStream(memory_, user_);
}

Residence::Residence(Value& root, offload::Pool pool)
    : pool(pool), root_(root), user_(*streams::current(buffer().device())) {}

void Residence::noteView(const ValuePtr& view) {
  if (views_.size() == views_.capacity())
    std::erase_if(views_, [](const auto& earlier) { return earlier.expired(); });
  views_.emplace_back(view);
}

void Residence::fetch() {
  if (!away_) return;
  const UnseenCopy unseen;
  const c10::DeviceGuard onDevice(buffer().device());
  const c10::Storage& storage = buffer().storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  user_ = *streams::current(buffer().device());
  arrival_ = copyBeside(user_, wholeStorageOf(buffer()), host_, left_);
  away_ = false;
}

void Residence::awaitArrival() {
  if (const auto arrival = std::exchange(arrival_, nullptr)) arrival->block(user_);
}

void Residence::use(bool mayWrite) {
  const c10::Stream now = *streams::current(buffer().device());
  if (streams::severalInUse() && streams::isCapturing(now.device()))
    refuse("a CUDA graph cannot hold an offloaded tensor, whose address changes. Leave out offload=.");
  fetch();
  awaitArrival();
  if (now != user_) {
    streams::follow(std::exchange(user_, now));
    streams::noteUse(buffer());
  }
  if (mayWrite) onHostAt_.reset();
}

bool Residence::isHeldAlone() {
  std::map<const c10::TensorImpl*, size_t> holders{{buffer().unsafeGetTensorImpl(), 1}};
  std::vector<ValuePtr> living;
  for (const auto& weak : views_) {
    ValuePtr view = weak.lock();
    if (!view || !view->unfetched().is_alias_of(buffer()) || std::ranges::count(living, view) > 0) continue;
    ++holders[view->unfetched().unsafeGetTensorImpl()];
    living.push_back(std::move(view));
  }
  const auto isOurs = [&](const Tensor& alias) {
    return alias.use_count() == holders[alias.unsafeGetTensorImpl()];
  };
  return buffer().storage().use_count() == holders.size() && isOurs(buffer()) &&
         std::ranges::all_of(living, isOurs, &Value::unfetched);
}

void Residence::evict(std::list<Departure>& departures) {
  const c10::Storage& storage = buffer().storage();
  const Record& record = root_.record();
  if (away_ || storage.nbytes() == 0 || !storage.resizable() || root_.lastLayout()->hasPending() ||
      record.arriving || !isHeldAlone())
    return;
  const UnseenCopy unseen;
  awaitArrival();
  const std::pair now(record.stamp(), record.buffers);
  const bool copies = onHostAt_ != now;
  if (copies) {
    // The program knows nothing of a stream that filled a swapped buffer.
    if (record.swappedOn && record.swappedOn != user_) markOn(*record.swappedOn)->block(user_);
    if (const auto bytes = static_cast<int64_t>(storage.nbytes()); !host_.defined() || host_.numel() != bytes)
      host_ = at::empty({bytes}, at::device(at::kCPU).dtype(at::kByte).pinned_memory(true));
    left_ = copyBeside(user_, host_, wholeStorageOf(buffer()), nullptr);
    onHostAt_ = now;
  }
  departures.emplace_back(storage.set_data_ptr(c10::DataPtr(nullptr, storage.device())), user_,
                          copies ? left_ : nullptr);
  if (!copies) departures.pop_back();
  away_ = true;
}

}  // namespace shardwright
