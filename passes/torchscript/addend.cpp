// The bias that a promoted product adds. The coming sum would count it once per rank, so only the first rank
// adds its own, which must therefore be every rank's.
#include <map>
#include <mutex>

#include "plugin/comm/agree.h"
#include "plugin/comm/group.h"
#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/training/replica_hashes.h"

namespace shardwright::passes::script {
namespace {

// On an accelerator a write through .data leaves no trace, and a comparison ends only at a later one.
constexpr int kCallsBetweenComparisons = 16;

struct ComparedBias {
  /// Keeps the address from being used again.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  std::optional<int64_t> stamp;
  int calls = 0;
};

// A bias that stays as it is costs no exchange between the hosts.
void compareBias(const at::Tensor& bias, const Axis& axis) {
  static std::mutex mutex;
  static auto* const compared = new std::map<const c10::TensorImpl*, ComparedBias>;
  // A series of comparisons outlasts the call, and so must its mesh.
  static auto* const meshes = new std::map<std::string, Mesh>;
  const std::lock_guard lock(mutex);
  if (!compared->contains(bias.unsafeGetTensorImpl()))
    std::erase_if(*compared, [](const auto& entry) { return entry.second.tensor.expired(); });
  ComparedBias& last =
      compared
          ->try_emplace(bias.unsafeGetTensorImpl(), decltype(ComparedBias::tensor)(bias.getIntrusivePtr()))
          .first->second;
  const at::Tensor values = bias.tensor_data();
  const int64_t stamp = bias.is_cpu() ? checksum(values) : bias.is_inference() ? 0 : bias._version();
  if (last.stamp == stamp && (bias.is_cpu() || ++last.calls < kCallsBetweenComparisons)) return;

  last.stamp.reset();
  const std::string name = text(axis.group, " of ", axis.size, " on ", axis.device);
  const Mesh& mesh = meshes->try_emplace(name, Mesh{name, {axis}, membersOf(axis)}).first->second;
  requireAlike({values},
               {.mesh = mesh, .name = "a bias that sw.compile has moved across a sum", .exact = true},
               "Keep it equal on all ranks, or pass promote_linear=False.");
  last.stamp = stamp;
  last.calls = 0;
}

// The gradient comes from bias_gradient.
std::optional<at::Tensor> addendOn(const Axis& axis, const at::Tensor& bias, const at::Tensor& weight) {
  if (!isVirtual(axis)) compareBias(bias, axis);
  return axis.coordinate == 0 ? std::optional(bias.detach().to(weight.scalar_type())) : std::nullopt;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("addend(Tensor bias, Tensor weight, str mesh, str axis) -> Tensor?"),
        [](const at::Tensor& bias, const at::Tensor& weight, const std::string& mesh,
           const std::string& axis) { return addendOn(axisOf(mesh, axis), bias, weight); });
  m.def(conservative("addend.group(Tensor bias, Tensor weight, str group) -> Tensor?"),
        [](const at::Tensor& bias, const at::Tensor& weight, const std::string& group) {
          return addendOn(Group::asAxis(group, c10::DeviceTypeName(bias.device().type(), true)), bias,
                          weight);
        });
}

}  // namespace shardwright::passes::script
