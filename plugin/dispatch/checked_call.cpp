#include "plugin/dispatch/checked_call.h"

#include "plugin/comm/agree.h"
#include "plugin/comm/check.h"
#include "plugin/layout/error.h"

namespace shardwright {
namespace {

constexpr size_t kMaxStepText = 300;

// Any rank may look at whole tensors alone. Feeding data to a parameter, or changing one, is for all.
bool involvesAllRanks(const Invocation& invocation) {
  if (invocation.traits.isView) return false;
  if (!invocation.whole) return true;
  bool parameter = false, data = false;
  for (const auto& slot : invocation.slots) {
    parameter |= slot.value != nullptr && slot.value->record().weight != Weight::Activation;
    data |= slot.written || (slot.value == nullptr && slot.tensor.numel() > 1);
  }
  return parameter && data;
}

std::string stepText(const Invocation& invocation) {
  std::string arguments;
  const auto add = [&](const std::string& word) { arguments += (arguments.empty() ? "" : ", ") + word; };
  for (size_t arg = 0; arg < invocation.traits.written.size(); ++arg) {
    const IValue& value = invocation.args()[arg];
    if (value.isScalar() || value.isIntList()) add(text(value));
    forEachTensor(value, [&](const Tensor& tensor, int) {
      add(tensor.unsafeGetTensorImpl()->is_wrapped_number() ? text(IValue(tensor.item())) : describe(tensor));
    });
  }
  if (arguments.size() > kMaxStepText)
    arguments =
        text(arguments.substr(0, kMaxStepText), "... #", std::hex, std::hash<std::string>()(arguments));
  return text(invocation.traits.name, "(", arguments, ")");
}

void compareCall(const Invocation& invocation) {
  const Mesh& mesh = *invocation.mesh;
  std::vector<std::vector<check::Replica>> replicas(mesh.rank());
  for (const auto& slot : invocation.slots) {
    if (isUnread(invocation, slot)) continue;
    const Piece piece = pieceOn(slot.tensor, mesh);
    if (std::ranges::none_of(piece.layout->placements(), &Placement::isWhole)) continue;
    const check::Replica replica{text("operand '", invocation.traits.op.schema().arguments()[slot.arg].name(),
                                      "' (", describe(slot.tensor), ")"),
                                 checksum(piece.data)};
    for (int a = 0; a < mesh.rank(); ++a)
      if ((*piece.layout)[a].isWhole()) replicas[a].push_back(replica);
  }
  const std::string step = stepText(invocation);
  std::string fault;
  for (int a = 0; a < mesh.rank(); ++a) fault = check::compare(mesh.axes[a], step, replicas[a], fault);
  TORCH_CHECK(fault.empty(), fault);
}

}  // namespace

bool isUnread(const Invocation& invocation, const Invocation::Slot& slot) {
  const c10::FunctionSchema& schema = invocation.traits.op.schema();
  const std::string& argument = schema.arguments()[slot.arg].name();
  const auto scratch = {"philox", "rng_state", "unused", "reserve", "workspace"};
  // These may be given torch.empty, and overwrite or ignore all of it.
  const std::optional<int> beta = slot.arg == 0 ? schema.argumentIndexWithName("beta") : std::nullopt;
  const bool isScaledAway =
      beta && invocation.args()[*beta].isScalar() && invocation.args()[*beta].toScalar().equal(0);
  const bool isTarget =
      slot.arg == 0 && (schema.name().ends_with("scatter") || schema.name() == "aten::index_copy" ||
                        schema.name() == "aten::index_put");
  return slot.written || isScaledAway || isTarget || slot.tensor.is_meta() ||
         schema.name().ends_with("_like") || schema.name().starts_with("aten::new_") ||
         std::ranges::any_of(scratch, [&](const char* prefix) { return argument.starts_with(prefix); });
}

CheckedCall::CheckedCall(const Invocation& invocation) {
  if (!Scope::isOpen() && involvesAllRanks(invocation)) compareCall(invocation);
  scope_.emplace();
}

}  // namespace shardwright
