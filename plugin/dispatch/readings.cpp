#include "plugin/dispatch/readings.h"

#include <bit>
#include <span>

#include "plugin/comm/group.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/training/backlog.h"
#include "plugin/training/graph_replays.h"
#include "plugin/training/replica_hashes.h"

namespace shardwright::readings {
namespace {

constexpr size_t kMostTensors = 1024, kLastingPerCall = 16, kInOneTurn = 4;
constexpr const char* kWhere = " took in the model's call";

struct Numbers {
  const char* op = "";
  uint64_t count = 0, exact = 0;
  double logSum = 0;

  // On an accelerator a number may come from .item() on a replica, and those agree only up to rounding.
  void add(double real, bool mayRound) {
    const bool rounds = mayRound && std::isnormal(real);
    ++count;
    exact += mixed(1, std::bit_cast<uint64_t>(rounds ? std::copysign(1.0, real) : real));
    if (rounds) logSum += std::log(std::abs(real));
  }
};

struct Noted {
  /// By operator. Those on replicas alone come second, since one rank may run more of them, to log a metric.
  std::array<std::map<uint64_t, Numbers>, 2> numbers;
  Readings tensors;
  /// Those of this call and of the last, by a hash of the memory and the geometry. A weak pointer keeps the
  /// address from being used again.
  std::unordered_map<uint64_t, c10::weak_intrusive_ptr<c10::StorageImpl>> now, before;
  /// Tensors that outlast a call, such as frozen weights, may be many. So they take turns.
  size_t lasting = 0, firstInTurn = 0;
  /// By operator and size: how many of those have come, and whether the latest few have their turn. They
  /// share it, since the ranks may meet them in other orders.
  std::unordered_map<uint64_t, std::pair<size_t, bool>> alike;

  bool takeTurn(uint64_t kind) {
    const bool isInWindow = lasting++ - firstInTurn < kLastingPerCall;
    auto& [count, hasTurn] = alike[kind];
    if (count++ % kInOneTurn == 0) hasTurn = isInWindow;
    return hasTurn;
  }
};

std::mutex notedMutex;
auto* const noted = new std::map<const Mesh*, Noted>;
thread_local std::vector<std::pair<const Mesh*, Call>> calls;

uint64_t identityOf(const Tensor& plain) {
  const auto storage = reinterpret_cast<uintptr_t>(plain.storage().unsafeGetStorageImpl());
  const uint64_t place =
      mixed(mixed(storage, plain.storage_offset()), static_cast<uint64_t>(plain.scalar_type()));
  return mixedWith(mixedWith(place, plain.sizes()), plain.strides());
}

// A run of elements leaves an accelerator with no kernel. Each call takes another.
Tensor partOf(const Tensor& plain, const Mesh& mesh) {
  if (plain.is_cpu() || !plain.is_contiguous() || plain.numel() <= kMostSampled) return thinned(plain);
  const Aside aside;
  const auto turn = static_cast<int64_t>(Provenance::callsOn(mesh) % ceilDiv(plain.numel(), kMostSampled));
  return plain.view(-1).slice(0, turn * kMostSampled, (turn + 1) * kMostSampled);
}

void enterCall(const std::string& name, bool thorough) {
  const Mesh& mesh = Mesh::named(name);
  calls.emplace_back(&mesh, thorough ? Call::Thorough : Call::Ordinary);
  if (!isVirtual(mesh)) Backlog::of(mesh).flushBeforeFinishing(noted, [&mesh] { handOver(mesh); });
}

void leaveCall(bool returned) {
  if (calls.empty()) refuse("leave_compared_call has no call to end. Call enter_compared_call first.");
  const auto [mesh, call] = calls.back();
  calls.pop_back();
  if (!returned || isVirtual(*mesh)) {
    const std::lock_guard lock(notedMutex);
    noted->erase(mesh);
  } else if (call == Call::Thorough) {
    const traffic::Cause cause("shardwright::call");
    const traffic::Diversion unlogged;
    handOver(*mesh);
    Backlog::of(*mesh).finish(3);
  }
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("enter_compared_call(str mesh, bool thorough) -> ()"), enterCall);
  m.def(conservative("leave_compared_call(bool returned) -> ()"), leaveCall);
}

}  // namespace

Call callOn(const Mesh& mesh) {
  return !calls.empty() && calls.back().first == &mesh ? calls.back().second : Call::None;
}

void noteNumbers(const Invocation& invocation) {
  if (WithoutNumbers::isOpen()) return;
  const bool mayRound = invocation.mesh->axes[0].device != "cpu";
  Numbers own;
  for (const IValue& argument : std::span(invocation.stack).subspan(invocation.first)) {
    for (const IValue& value : argument.isList() ? argument.toListRef() : at::ArrayRef<IValue>(argument)) {
      if (value.isInt()) own.add(static_cast<double>(value.toInt()), false);
      if (value.isBool()) own.add(value.toBool() ? 1 : 0, false);
      if (value.isDouble()) own.add(value.toDouble(), mayRound);
    }
  }
  for (const auto& slot : invocation.slots) {
    if (!slot.tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    const at::Scalar number = numberIn(slot.tensor);
    own.add(number.toComplexDouble().real(), mayRound && !number.isIntegral(true));
  }
  if (own.count == 0) return;
  const std::lock_guard lock(notedMutex);
  Numbers& all = (*noted)[invocation.mesh].numbers[invocation.whole ? 1 : 0][invocation.traits.digest];
  all = {invocation.traits.name, all.count + own.count, all.exact + own.exact, all.logSum + own.logSum};
}

void noteTensor(const Mesh& mesh, const char* op, const Tensor& plain) {
  if (!isPlain(plain) || plain.numel() == 0 || !plain.has_storage()) return;
  const uint64_t identity = identityOf(plain);
  std::unique_lock lock(notedMutex);
  Noted& own = (*noted)[&mesh];
  if (own.now.contains(identity) || own.now.size() == kMostTensors) return;
  own.now.emplace(identity, plain.storage().getWeakStorageImpl());
  if (streams::isCapturing(plain.device())) {
    lock.unlock();
    return replays::noteReplicas({plain.tensor_data()}, {mesh, text("a plain tensor that ", op, kWhere)});
  }
  const uint64_t kind = mixed(std::hash<std::string_view>()(op), plain.numel());
  if (own.before.contains(identity) && !own.takeTurn(kind)) return;
  own.tensors.form += kind;
  own.tensors.entries.push_back(
      {.op = op, .sample = std::make_shared<HostSample>(partOf(plain, mesh)), .mayRound = !plain.is_cpu()});
}

void handOver(const Mesh& mesh) {
  std::unique_lock lock(notedMutex);
  Noted& own = (*noted)[&mesh];
  std::array<Readings, 3> all{Readings{"a number that ", kWhere}, Readings{"a number that ", kWhere},
                              std::exchange(own.tensors, {})};
  for (size_t k = 0; k < 2; ++k) {
    for (const auto& [digest, numbers] : std::exchange(own.numbers[k], {})) {
      all[k].form = mixed(mixed(all[k].form, digest), numbers.count);
      all[k].entries.push_back({.op = numbers.op, .exact = numbers.exact, .logSum = numbers.logSum});
    }
  }
  all[2].before = "a plain tensor that ";
  all[2].after = kWhere;
  all[2].unordered = true;
  own.alike.clear();
  if (!own.now.empty()) {
    own.before = std::exchange(own.now, {});
    own.firstInTurn += kLastingPerCall;
    if (own.firstInTurn >= std::exchange(own.lasting, 0)) own.firstInTurn = 0;
  }
  lock.unlock();
  for (Readings& readings : all) Backlog::of(mesh).add(std::move(readings));
}

}  // namespace shardwright::readings
