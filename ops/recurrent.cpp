// Recurrent layers on CUDA. PyTorch's way to cuDNN reads the weights' addresses, so each rank runs the whole
// operator on plain tensors: its rows of the batch, and all of the weights.
#include <ATen/ops/dropout.h>

#include "ops/common/support.h"
#include "plugin/comm/recording.h"

namespace shardwright {
namespace {

// cuDNN's own dropout would give every rank's rows the same masks.
Stack layerByLayer(const Call& call) {
  const std::vector<Tensor> weights = call["params"].toTensorVector();
  const int64_t layers = call.integer("num_layers"), each = std::ssize(weights) / layers,
                directions = call.flag("bidirectional") ? 2 : 1;
  Call layer = call.with("num_layers", 1).with("dropout", 0.0);
  Stack results;
  std::vector<std::vector<Tensor>> states(call.op.schema().returns().size());
  for (int64_t k = 0; k < layers; ++k) {
    if (k > 0) layer[0] = at::dropout(results[0].toTensor(), call.real("dropout"), true);
    layer["params"] = at::TensorList(weights).slice(k * each, each).vec();
    layer["hx"] = call["hx"];
    mapTensors(layer["hx"], [&](const Tensor& state) { return state.narrow(0, k * directions, directions); });
    results = layer.run();
    for (size_t r = 1; r < results.size(); ++r) states[r].push_back(results[r].toTensor());
  }
  for (size_t r = 1; r < results.size(); ++r) results[r] = at::cat(states[r]);
  return results;
}

Stack onOwnRows(const Call& call) {
  const Mesh& mesh = meshOf(call);
  const Tensor input = call.tensor(0);
  const int batch = call.flag("batch_first") ? 0 : 1;
  Placements rows(mesh.rank()), sums = rows;
  for (int a = 0; a < mesh.rank() && isSharded(input) && !call.given("batch_sizes"); ++a) {
    const Placement own = (*valueOf(input).layout())[a];
    if (own.dim != batch) continue;
    rows[a] = own;
    sums[a] = Placement::pending();
  }
  const bool split = std::ranges::any_of(rows, &Placement::isSplit);
  if (split && call.flag("train") && call.real("dropout") > 0 && call.integer("num_layers") > 1)
    return layerByLayer(call);
  cannotRecord("it has a recurrent layer");

  const auto byRows = [&](Shape shape, int dim) {
    Placements placements = rows;
    for (Placement& own : placements) own.dim = own.isSplit() ? dim : -1;
    return Layout::make(mesh, std::move(shape), std::move(placements));
  };
  const auto own = [](const Tensor& tensor, const LayoutPtr& layout, const LayoutPtr& ofGradient) {
    return local(isSharded(tensor) && valueOf(tensor).layout() == layout ? tensor : moved(tensor, layout),
                 ofGradient);
  };
  Call plain = call;
  plain[0] = own(input, byRows(input.sizes().vec(), batch), nullptr);
  if (call.given("batch_sizes")) plain["batch_sizes"] = full(call.tensor("batch_sizes"));
  mapTensors(plain["hx"],
             [&](const Tensor& state) { return own(state, byRows(state.sizes().vec(), 1), nullptr); });
  mapTensors(plain["params"], [&](const Tensor& weight) {
    return own(weight, Layout::whole(mesh, weight.sizes().vec()),
               Layout::make(mesh, weight.sizes().vec(), sums));
  });
  Stack results = plain.run();
  for (size_t r = 0; r < results.size(); ++r) {
    const Tensor piece = results[r].toTensor();
    const int dim = r == 0 ? batch : 1;
    Shape shape = piece.sizes().vec();
    if (split) shape[dim] = input.size(batch);
    const Tensor result = fromLocal(piece, byRows(shape, dim));
    valueOf(result).record().pinned = false;
    results[r] = result;
  }
  return results;
}

void runRecurrent(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  if (!torch::jit::peek(*stack, 0, count).toTensor().is_cuda())
    return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey),
                              stack);
  std::ranges::move(onOwnRows({op, torch::jit::pop(*stack, count)}), std::back_inserter(*stack));
}

}  // namespace

SHARDWRIGHT_FIRST_USE_IMPL(aten, m) {
  for (const std::string name : {"lstm", "gru", "rnn_tanh", "rnn_relu"})
    for (const char* overload : {".input", ".data"})
      m.impl((name + overload).c_str(), torch::CppFunction::makeFromBoxedFunction<&runRecurrent>());
}

}  // namespace shardwright
