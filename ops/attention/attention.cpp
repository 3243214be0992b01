// The rules of fused attention. Batch and heads split freely; query heads follow the key head that they
// share. A sequence that is still split here goes round a ring: see heads.cpp for the alternative.
#include "ops/attention/attention.h"

namespace shardwright {
namespace {

bool canGoRoundRing(const Call& call) {
  const bool maskLearns = call.given("grad_input_mask")
                              ? call["grad_input_mask"].toListRef()[3].toBool()
                              : call.given("attn_bias") && call.tensor("attn_bias").requires_grad();
  // Unlike the other kernels, flash attention lines its causal mask up with the last key.
  const bool fromEnd = isAttentionKernel(call.op, "flash") && call.flag("is_causal") &&
                       call.tensor("query").size(kSequence) != call.tensor("key").size(kSequence);
  return call.real("dropout_p") == 0 && !maskLearns && !fromEnd;
}

void attention(Rule& r) {
  const Call& call = r.call();
  const Shape query = r.shape("query"), key = r.shape("key"), value = r.shape("value");
  const bool backward = call.given("out"), draws = !backward && call.real("dropout_p") > 0;
  if (!r.require(query.size() == 4 && key.size() == 4 && value.size() == 4 && product(key) > 0 &&
                 product(query) > 0 && query[3] == key[3] && key[kSequence] == value[kSequence] &&
                 !call.flag("return_debug_mask") && call.op.operator_name().overload_name.empty() &&
                 !(draws && baseName(call.op).ends_with("for_cpu"))))
    return;
  const Kind kind = draws ? Kind::Exchange : Kind::Free;
  const Dim batch = r.factor(kind), head = r.factor(kind);
  if (draws) r.onPieces = [=](const Local& local) { return attendWithDropout(local, batch, head); };
  Dims queries{batch, head.times(query[kHead] / key[kHead])}, keys{batch, head};
  for (const char* name : kMasks) r.broadcast(name, queries + Dims(2));
  const Dims ofMask = queries;
  const auto isSplit = [&](const char* name) { return splitsDim(call.tensor(name), kSequence); };
  if ((isSplit("query") || std::ranges::any_of(kLikeKey, isSplit)) && canGoRoundRing(call)) {
    const Dim sequence = r.factor(Kind::Exchange).loosely();
    queries.push_back(sequence);
    keys.push_back(sequence);
    for (const char* name : kMasks)
      if (call.given(name) && r.dims(name) == 4 && r.shape(name)[kSequence] > 1)
        r.broadcast(name, queries + Dims(1));
    r.across = [sequence](const Local& local) { return attendInRing(local, sequence); };
  }
  // Forward has two products, and backward five.
  r.multiplyAdds = (backward ? 5 : 2) * static_cast<double>(product(query)) *
                   static_cast<double>(key[kSequence]) * (call.flag("is_causal") ? 0.5 : 1);
  r.attends = true;
  for (const char* name : kLikeQuery) r.in(name, queries);
  for (const char* name : kLikeKey) r.in(name, keys);
  for (const char* name : kInRows) r.prepares(name, withDenseRows);
  if (isAttentionKernel(call.op, "efficient"))
    r.prepares("attn_bias", withMasksRows).prepares("out", sequenceFirst);
  backward ? r.out(queries).out(keys).out(keys).out(ofMask) : r.out(queries).out(queries).out({}, true);
}

// A kernel draws its mask again by a row's place in the piece, so backward needs the very pieces that forward
// had. The log-sum-exp still lies as they did.
std::optional<Stack> onForwardsPieces(const Call& call) {
  if (call.real("dropout_p") == 0 || call.tensor("query").dim() != 4) return std::nullopt;
  const Mesh& mesh = meshOf(call);
  const Placements forward = pieceOn(call.tensor("logsumexp"), mesh).layout->placements();
  Call placed = call;
  bool moves = false;
  const auto place = [&](const char* name, bool isMask) {
    if (!call.given(name)) return;
    const Tensor tensor = call.tensor(name);
    const LayoutPtr now = pieceOn(tensor, mesh).layout;
    Placements wanted = forward;
    for (int a = 0; a < mesh.rank(); ++a) {
      Placement& own = wanted[a];
      if (!own.isSplit()) continue;
      if (isMask && ((*now)[a].isWhole() || tensor.dim() != 4 || tensor.size(own.dim) != own.split.size())) {
        own = {};
      } else {
        own.split = *own.split.coarsened(own.split.size() / tensor.size(own.dim));
      }
    }
    if (wanted == now->placements()) return;
    placed[name] = laidOut(tensor, Layout::make(mesh, now->shape(), std::move(wanted)));
    moves = true;
  };
  for (const char* name : kLikeQuery) place(name, false);
  for (const char* name : kLikeKey) place(name, false);
  for (const char* name : kMasks) place(name, true);
  return moves ? std::optional(placed.run()) : std::nullopt;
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
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    rule({"_scaled_dot_product_" + kind}, attention).readsScalars().aboveAutograd = tradeInDryRun;
    kernel({"_scaled_dot_product_" + kind + "_backward"}, onForwardsPieces)
        .then(attention)
        .readsScalars()
        .aboveAutograd = tradeInDryRun;
  }
  rule({"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}, wholeLayer);
  kernel({"_fused_sdp_choice"}, chooseKernel).declares(noFactors);
}

}  // namespace
}  // namespace shardwright
