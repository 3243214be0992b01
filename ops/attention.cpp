// Fused attention on [batch, head, sequence, feature]. Batch and heads split freely; query heads follow the
// key head that they share. A split sequence is traded for split heads, or else goes round a ring.
#include <ATen/ops/empty.h>
#include "ops/ring.h"
#include "plugin/comm/environment.h"

namespace shardwright {
namespace {

constexpr std::array kLikeQuery{"query", "out", "grad_out", "grad_out_", "logsumexp"};
constexpr std::array kLikeKey{"key", "value"};
constexpr std::array kMasks{"attn_mask", "attn_bias"};

LayoutPtr placedOn(const Tensor& tensor, const std::vector<int>& axes, const Placements& wanted) {
  Placements placements = layoutOf(tensor)->placements();
  for (const int a : axes) placements[a] = wanted[a];
  return Layout::make(layoutOf(tensor)->mesh(), tensor.sizes().vec(), std::move(placements));
}

void place(Call& call, Arg arg, const std::vector<int>& axes, const Placements& wanted) {
  if (call.given(arg)) call[arg] = laidOut(call.tensor(arg), placedOn(call.tensor(arg), axes, wanted));
}

Stack attendByHeads(const Local& local, const std::vector<int>& axes) {
  const Tensor query = local.tensor("query"), key = local.tensor("key");
  Placements ofKeys = layoutOf(key)->wholeAlong(kSequence)->placements(), ofQueries = ofKeys;
  for (const int a : axes) {
    ofKeys[a] = Placement::along(kHead, cut(local.mesh, a, ofKeys, kHead, key.size(kHead)));
    ofQueries[a] = Placement::along(kHead, ofKeys[a].split.scaled(query.size(kHead) / key.size(kHead)));
  }
  Call call = local;
  for (const char* name : kLikeQuery) place(call, name, axes, ofQueries);
  for (const char* name : kLikeKey) place(call, name, axes, ofKeys);
  Stack results = call.run();
  // The log-sum-exp stays with the heads, where backward needs it.
  const std::vector<Tensor> likes =
      local.given("out") ? std::vector{query, key, local.tensor("value")} : std::vector{query};
  for (size_t k = 0; k < likes.size(); ++k)
    mapTensors(results[k], [&](const Tensor& result) {
      return laidOut(result, placedOn(result, axes, layoutOf(likes[k])->placements()));
    });
  return results;
}

Stack attendAroundRing(const Local& local, const std::vector<int>& axes) {
  const Tensor query = local.tensor("query");
  Placements ofQueries = layoutOf(query)->placements();
  for (const int a : axes)
    if (ofQueries[a].isWhole())
      ofQueries[a] =
          Placement::along(kSequence, cut(local.mesh, a, ofQueries, kSequence, query.size(kSequence)));
  Call call = local;
  for (const char* name : kLikeQuery) place(call, name, axes, ofQueries);
  place(call, "value", axes, layoutOf(local.tensor("key"))->placements());
  if (call.given("attn_mask")) {
    Tensor mask = call.tensor("attn_mask");
    while (mask.dim() < query.dim()) mask = mask.unsqueeze(0);
    call["attn_mask"] = mask;
    if (mask.size(kSequence) > 1) place(call, "attn_mask", axes, ofQueries);
  }
  return attendInRing(call);
}

bool prefersRing() {
  const std::string word = environmentWord("SHARDWRIGHT_ATTENTION");
  TORCH_CHECK(word.empty() || word == "auto" || word == "ring", "[shardwright] SHARDWRIGHT_ATTENTION is '",
              word, "'. Set it to auto or ring.");
  return word == "ring";
}

Stack attendOverSequence(const Local& local, Dim sequence) {
  const LayoutPtr keys = layoutOf(local.tensor("key"));
  std::vector<int> axes;
  int64_t ways = 1;
  bool keysAreSplit = true;
  for (int a = 0; a < local.mesh.rank(); ++a) {
    if (local.factors[a].dim == sequence.factor) {
      axes.push_back(a);
      keysAreSplit &= (*keys)[a].isSplit();
    }
    if (local.factors[a].dim == sequence.factor || (*keys)[a].dim == kHead) ways *= local.mesh.axes[a].size;
  }
  const bool hasRing = baseName(local.op).find("for_cpu") != std::string::npos;
  const bool headsDivide = keysAreSplit && keys->shape()[kHead] % ways == 0;
  return hasRing && (prefersRing() || !headsDivide) ? attendAroundRing(local, axes)
                                                    : attendByHeads(local, axes);
}

void attention(Rule& r) {
  const Call& call = r.call();
  const Shape query = r.shape("query"), key = r.shape("key"), value = r.shape("value");
  // A fused kernel's dropout depends on the shape that it is given, so pieces would not match one device.
  if (!r.require(query.size() == 4 && key.size() == 4 && value.size() == 4 && product(key) > 0 &&
                 product(query) > 0 && query[3] == key[3] && key[kSequence] == value[kSequence] &&
                 call.real("dropout_p") == 0))
    return;
  const Dim batch = r.factor(), head = r.factor();
  Dims queries{batch, head.times(query[kHead] / key[kHead])}, keys{batch, head};
  for (const char* name : kMasks) r.broadcast(name, queries + Dims(2));
  const Dims ofMask = queries;
  const auto isSplit = [&](const char* name) { return splitsDim(call.tensor(name), kSequence); };
  if (isSplit("query") || std::ranges::any_of(kLikeKey, isSplit)) {
    const Dim sequence = r.factor(Kind::Exchange).loosely();
    queries.push_back(sequence);
    keys.push_back(sequence);
    for (const char* name : kMasks)
      if (call.given(name) && r.dims(name) == 4 && r.shape(name)[kSequence] > 1)
        r.broadcast(name, queries + Dims(1));
    r.across = [sequence](const Local& local) { return attendOverSequence(local, sequence); };
  }
  for (const char* name : kLikeQuery) r.in(name, queries);
  for (const char* name : kLikeKey) r.in(name, keys);
  call.given("out") ? r.out(queries).out(keys).out(keys).out(ofMask)
                    : r.out(queries).out(queries).out({}, true);
}

// The inference path of nn.MultiheadAttention and nn.TransformerEncoderLayer, for a split batch.
void wholeLayer(Rule& r) {
  const Dims batch = r.factors(1);
  r.out(batch).require(!r.call().given("mask") && r.dims(0) == 3);
  for (const Operand& operand : r.operands()) {
    const Tensor tensor = r.call().tensor(operand.arg);
    if (tensor.dim() == 3) {
      r.in(operand.arg, batch);
    } else {
      r.require(!isSharded(tensor) || !layoutOf(tensor)->hasSplit());
    }
  }
}

// Chooses by the global sizes, so that all ranks take the same kernel.
std::optional<Stack> chooseKernel(const Call& call) {
  Call plain = call;
  for (IValue& value : plain.args)
    mapTensors(value, [](const Tensor& tensor) {
      if (!isSharded(tensor) || tensor.dim() == 0) return gathered(tensor);
      return at::empty({tensor.size(-1)}, tensor.options()).expand(tensor.sizes());
    });
  return plain.run();
}

SHARDWRIGHT_RULES(attention) {
  for (const std::string kind :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"})
    rule({"_scaled_dot_product_" + kind, "_scaled_dot_product_" + kind + "_backward"}, attention)
        .readsScalars();
  rule({"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}, wholeLayer);
  kernel({"_fused_sdp_choice"}, chooseKernel);
}

}  // namespace
}  // namespace shardwright
