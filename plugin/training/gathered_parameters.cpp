#include "plugin/training/gathered_parameters.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <map>

#include "plugin/comm/recording.h"
#include "plugin/layout/error.h"
#include "plugin/layout/reading.h"
#include "plugin/training/bundle.h"

namespace shardwright {
namespace {

bool isStored(Value& value) {
  return value.record().weight == Weight::Parameter &&
         std::ranges::any_of(value.lastLayout()->placements(), &Placement::stored);
}

ValuePtr originOf(Value& cast) {
  ValuePtr origin = isFreshCast(cast) ? cast.record().origin->root.lock() : ValuePtr();
  const bool alike = origin && isStored(*origin) && origin->record().stamp() == cast.record().origin->stamp &&
                     origin->lastLayout() == cast.lastLayout();
  return alike ? origin : ValuePtr();
}

}  // namespace

Tensor gatheredCopy(Value& root, const LayoutPtr& layout, at::ScalarType dtype) {
  // The copy may outlive an inference-mode block.
  const c10::InferenceMode ordinary(false);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  root.noticeRawWrites();
  const Bundle::Seat seat{&root, layout};
  if (!Bundle::isSeated(seat)) Bundle::form({seat}, Bundle::Role::Single);
  const ParameterState& state = stateOf(root);
  return inOrder(state.bundle->whole(state.seat, dtype).to(dtype), root.strides());
}

Piece gatherStored(Value& root, uint8_t axes) {
  const LayoutPtr layout = gatheredOn(*root.lastLayout(), axes, /*onlyStored=*/true);
  if (layout == root.lastLayout()) return root.piece();
  const Piece& piece = root.piece();
  const at::ScalarType dtype = piece.data.scalar_type();
  const ValuePtr origin = originOf(root);
  Value& parameter = origin ? *origin : root;
  Tensor whole;
  if (!isRecording()) {
    whole = gatheredCopy(parameter, layout, dtype);
  } else if (const auto& input = stateOf(parameter).copyAsInput; input && parameter.record().stamp() == 0) {
    whole = input(layout, travelTypeOf(parameter, parameter.piece().data.scalar_type(), dtype));
  } else {
    // A graph has its own passes for bundling gathers and starting them early.
    whole = transfer({piece.data.to(travelTypeOf(root, dtype, dtype)), piece.layout}, layout);
  }
  return {inOrder(whole.to(dtype), root.strides()), layout};
}

void noteCast(Value& cast, Value& source) {
  const Tensor &to = cast.piece().data, &from = source.piece().data;
  if (!source.isRoot() || !cast.lastLayout()->hasSplit() || !to.is_floating_point() ||
      !from.is_floating_point() || to.dtype() == from.dtype() || to.device() != from.device() ||
      originOf(source))
    return;
  source.noticeRawWrites();
  cast.noticeRawWrites();
  cast.record().origin = std::make_shared<CastOrigin>(
      CastOrigin{c10::weak_intrusive_ptr(share(source)), source.record().stamp()});
}

bool isFreshCast(Value& root) { return root.record().origin && root.record().stamp() == 0; }

void bundleParameters(at::TensorList parameters, at::IntArrayRef blocks) {
  if (parameters.size() != blocks.size())
    refuse("bundle_parameters got ", parameters.size(), " parameters and ", blocks.size(),
           " numbers of blocks. Give one for each.");
  struct Party {
    Bundle::Role role;
    std::vector<Bundle::Seat> seats;
    size_t trained = 0;
  };
  std::vector<Party> parties;
  std::map<std::tuple<int64_t, const Axis*, bool, at::DeviceType>, size_t> places;
  for (size_t k = 0; k < parameters.size(); ++k) {
    if (!isSharded(parameters[k])) continue;
    Value& root = valueOf(parameters[k]);
    if (!root.isRoot() || !isStored(root)) continue;
    // After model.half(), say, the cast is the parameter.
    root.record().origin.reset();
    const LayoutPtr layout = gatheredOn(*root.lastLayout(), kAllAxes, /*onlyStored=*/true);
    const int a = soleAxis(*root.lastLayout(), *layout);
    if (a < 0 || !layout->mesh().axes[a].backend.bundles) continue;
    const auto [place, fresh] = places.try_emplace(
        {blocks[k], &layout->mesh().axes[a], stateOf(root).keepsCopy, parameters[k].device().type()},
        parties.size());
    if (fresh) parties.push_back({blocks[k] < 0 ? Bundle::Role::Outer : Bundle::Role::Block});
    Party& party = parties[place->second];
    if (std::ranges::count(party.seats, &root, &Bundle::Seat::root) > 0) continue;
    party.seats.push_back({&root, layout});
    party.trained += parameters[k].requires_grad() ? 1 : 0;
  }

  std::vector<std::shared_ptr<Bundle>> bundles;
  bool changed = false;
  for (const Party& party : parties) {
    std::shared_ptr<Bundle> bundle = stateOf(*party.seats[0].root).bundle;
    const auto inBundle = [&](const Bundle::Seat& seat) {
      return stateOf(*seat.root).bundle == bundle && Bundle::isSeated(seat);
    };
    if (!bundle || bundle->role() != party.role || bundle->size() != party.seats.size() ||
        !std::ranges::all_of(party.seats, inBundle)) {
      bundle = Bundle::form(party.seats, party.role);
      changed = true;
    }
    bundle->trained = party.trained;
    bundles.push_back(std::move(bundle));
  }
  if (changed) Bundle::chain(bundles);
}

void keepGathered(const Tensor& parameter, bool keep) {
  if (!isSharded(parameter) || !isStored(valueOf(parameter)))
    refuse(describe(parameter),
           " is no F parameter, so it has no gathered copy. Place it as F0 with sw.parallelize.");
  ParameterState& state = stateOf(valueOf(parameter));
  state.keepsCopy = keep;
  if (state.bundle) state.bundle->noteWrite();
}

}  // namespace shardwright
