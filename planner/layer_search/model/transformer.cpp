#include "planner/layer_search/model/transformer.h"

#include <algorithm>

namespace shardwright::planner {
namespace {

double attentionDensity(const Transformer& shape, const Block& block) {
  const double reach = block.window > 0 ? std::min(1.0, 1.0 * block.window / shape.sequence) : 1;
  return shape.causal ? reach - reach * reach / 2 : reach;
}

LayerType deriveBlock(const Transformer& shape, const Block& block) {
  const double tokens = shape.sequence;
  const double hidden = shape.hidden;
  const double e = elementBytes(shape.precision);
  const double stream = weightBytes(shape.precision);
  const double query = 1.0 * shape.heads * shape.headSize;
  const double qkv = query + 2.0 * shape.kvHeads * shape.headSize;
  const double inputs = shape.gated ? 2 : 1;  // projections into the MLP

  LayerType layer{.name = cat(block.experts > 0 ? "experts" : "dense", block.window > 0 ? ", windowed" : "")};
  layer.matmuls = {{tokens, hidden, qkv}, {tokens, query, hidden}};
  const auto addMlp = [&](double rows, double width, double count) {
    layer.matmuls.push_back({rows, hidden, inputs * width, count});
    layer.matmuls.push_back({rows, width, hidden, count});
  };
  if (block.ffn > 0) addMlp(tokens, block.ffn, 1);
  if (block.experts > 0) {
    layer.matmuls.push_back({tokens, hidden, 1.0 * block.experts});
    addMlp(tokens * block.activeExperts / block.experts, block.expertFfn, block.experts);
  }
  layer.parameters = shape.normVectors * hidden + block.extras;
  for (const Matmul& m : layer.matmuls) layer.parameters += m.inner * m.columns * m.count;
  layer.attentions = {{shape.heads, shape.kvHeads, 1.0 * shape.headSize, tokens, tokens,
                       attentionDensity(shape, block), shape.fusedAttention}};

  // Each half of the block has a norm, a cast under autocast, and a residual sum with its dropout mask.
  // Routing copies a token to each of its experts and back.
  const double mask = shape.dropout ? 1 : 0;
  const double cast = stream > e ? stream + e : 0;
  const double routed = 2 * e * block.activeExperts;
  const double inner = block.ffn + 1.0 * block.activeExperts * block.expertFfn;
  layer.traffic = {tokens * hidden * (2 * (2 * stream + cast + 2 * stream + e + mask) + 2 * routed),
                   tokens * e * ((shape.gated ? 5 : 2) * inner + 2 * qkv)};
  layer.kernels = 8;
  layer.saved = {tokens * hidden * (2 * (stream + e + mask) + routed),
                 tokens * e * (qkv + query + (shape.gated ? 4 : 2) * inner)};
  layer.inputBytes = tokens * hidden * e;
  layer.forwardSums = layer.backwardSums = 2;
  return layer;
}

}  // namespace

Model deriveModel(const Transformer& shape) {
  Model model{.name = shape.name, .precision = shape.precision, .sequence = shape.sequence};
  std::vector<Block> distinct;
  for (const Block& block : shape.blocks) {
    const auto type = std::ranges::find(distinct, block) - distinct.begin();
    model.layers.push_back(static_cast<int>(type));
    if (type < std::ssize(distinct)) continue;
    distinct.push_back(block);
    model.types.push_back(deriveBlock(shape, block));
  }
  const double e = elementBytes(shape.precision);
  const double states = 1.0 * shape.sequence * shape.hidden;
  const double logits = 1.0 * shape.sequence * shape.vocabulary;
  const double table = 1.0 * shape.vocabulary * shape.hidden;
  model.embedding = {
      .name = "embedding",
      .parameters = table + 1.0 * shape.learnedPositions * shape.hidden + shape.embeddingExtras,
      .traffic = {4 * states * weightBytes(shape.precision), 0},
      .kernels = 3,
      .saved = {shape.dropout ? states : 0, 0},
      .inputBytes = states * e,
      .forwardSums = 1};
  // The loss casts the logits to fp32, takes their log-softmax and keeps it.
  model.head = {.name = "head",
                .parameters = table + 1.0 * shape.finalNormVectors * shape.hidden + shape.headExtras,
                .matmuls = {{1.0 * shape.sequence, 1.0 * shape.hidden, 1.0 * shape.vocabulary}},
                .traffic = {2 * states * weightBytes(shape.precision), logits * (e + 12)},
                .kernels = 4,
                .saved = {states * (weightBytes(shape.precision) + e), logits * 4},
                .inputBytes = states * e,
                .backwardSums = 1};
  model.tiedParameters = shape.tied ? table : 0;
  return model;
}

}  // namespace shardwright::planner
