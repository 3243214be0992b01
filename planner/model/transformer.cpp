#include "planner/model/transformer.h"

#include <algorithm>

#include "planner/plan.h"
#include "planner/support/error.h"
#include "planner/support/text.h"

namespace shardwright::planner {
namespace {

constexpr int kLongestDefaultSequence = 4096;

// Bytes per element of the residual stream.
double streamBytes(const Transformer& shape) {
  return shape.precision == Precision::kBf16 || shape.precision == Precision::kFp16 ? 2 : 4;
}

double attentionDensity(const Transformer& shape, const Block& block) {
  const double reach = block.window > 0 ? std::min(1.0, 1.0 * block.window / shape.sequence) : 1;
  return shape.causal ? reach - reach * reach / 2 : reach;
}

LayerType deriveBlock(const Transformer& shape, const Block& block) {
  const double tokens = shape.sequence;
  const double hidden = shape.hidden;
  const double e = elementBytes(shape.precision);
  const double stream = streamBytes(shape);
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
  layer.parameters = 2 * hidden;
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

int sizeOr(const Json& config, std::initializer_list<std::string_view> keys, int otherwise) {
  const Json* found = config.findAny(keys);
  return found == nullptr ? otherwise : static_cast<int>(found->integer(0, kMostWidth));
}

// The first key is the one to name if all are missing.
int size(const Json& config, std::initializer_list<std::string_view> keys, int most = kMostWidth) {
  const Json* found = config.findAny(keys);
  return (found != nullptr ? *found : config.at(*keys.begin())).count(most);
}

std::string wordOf(const Json& config, std::initializer_list<std::string_view> keys) {
  const Json* found = config.findAny(keys);
  return found != nullptr && found->isText() ? lower(found->text()) : "";
}

bool listHas(const Json* list, int value) {
  return list != nullptr &&
         std::ranges::any_of(list->items(), [&](const Json& item) { return item.number() == value; });
}

// Shapes that the block above does not describe. Tracing the real module does.
void refuseOtherShapes(const Json& config) {
  const auto refuse = [](const Json& key) {
    fail(key.where(),
         " shows that this is not a plain stack of self-attention blocks. Run `shardwright profile model ",
         key.file(), "` and pass the file that it writes.");
  };
  if (config.flagOr("is_encoder_decoder", false)) refuse(config.at("is_encoder_decoder"));
  if (const Json* key = config.findAny({"kv_lora_rank", "state_size", "mamba_d_state", "linear_key_head_dim",
                                        "patch_size", "hidden_sizes", "conv_dim", "ffn_config"})) {
    refuse(*key);
  }
  if (const Json* kinds = config.find("layer_types")) {
    for (const Json& kind : kinds->items()) {
      const std::string word = lower(kind.text());
      if (!word.ends_with("attention") || word.starts_with("linear")) refuse(kind);
    }
  }
}

std::vector<Block> readBlocks(const Json& config, const Transformer& shape) {
  const int layers = size(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, kMostLayers);
  const Json* ratio = config.find("expansion_ratio");
  const int ffn =
      sizeOr(config, {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim"},
             shape.hidden * (ratio != nullptr ? ratio->count(64) : 4));
  Block sparse{.experts = sizeOr(config, {"num_local_experts", "num_experts", "n_routed_experts"}, 0)};
  if (sparse.experts > 0) {
    sparse.activeExperts = size(config, {"num_experts_per_tok", "experts_per_token"}, sparse.experts);
    sparse.expertFfn = sizeOr(config, {"moe_intermediate_size"}, ffn);
    const int shared = sizeOr(config, {"n_shared_experts"}, 0) % 64;
    sparse.ffn = sizeOr(config, {"shared_expert_intermediate_size"}, shared * sparse.expertFfn);
  }
  const int firstSparse = sizeOr(config, {"first_k_dense_replace"}, 0);
  const int sparseStep = std::max(1, sizeOr(config, {"decoder_sparse_step"}, 1));
  const int window = config.flagOr("use_sliding_window", true) ? sizeOr(config, {"sliding_window"}, 0) : 0;
  const Json* kinds = config.find("layer_types");
  if (kinds != nullptr && std::ssize(kinds->items()) != layers)
    kinds->reject(cat(layers, " entries, one for each layer"));

  std::vector<Block> blocks;
  for (int i = 0; i < layers; ++i) {
    const bool routed = sparse.experts > 0 && i >= firstSparse && (i + 1) % sparseStep == 0 &&
                        !listHas(config.find("mlp_only_layers"), i);
    Block& block = blocks.emplace_back(routed ? sparse : Block{.ffn = ffn});
    const bool slides = kinds == nullptr || lower(kinds->items()[i].text()).starts_with("sliding");
    if (slides && window < shape.sequence) block.window = window;
  }
  return blocks;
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
  model.embedding = {.name = "embedding",
                     .parameters = table + 1.0 * shape.learnedPositions * shape.hidden,
                     .traffic = {4 * states * streamBytes(shape), 0},
                     .kernels = 3,
                     .saved = {shape.dropout ? states : 0, 0},
                     .inputBytes = states * e,
                     .forwardSums = 1};
  // The loss casts the logits to fp32, takes their log-softmax and keeps it.
  model.head = {.name = "head",
                .parameters = table + shape.hidden,
                .matmuls = {{1.0 * shape.sequence, 1.0 * shape.hidden, 1.0 * shape.vocabulary}},
                .traffic = {2 * states * streamBytes(shape), logits * (e + 12)},
                .kernels = 4,
                .saved = {states * (streamBytes(shape) + e), logits * 4},
                .inputBytes = states * e,
                .backwardSums = 1};
  model.tiedParameters = shape.tied ? table : 0;
  return model;
}

Transformer readTransformer(const Json& root, std::optional<int> sequence) {
  const Json* text = root.find("text_config");
  const Json& config = text != nullptr ? *text : root;
  refuseOtherShapes(config);
  Transformer shape{.name = wordOf(root, {"model_type"}),
                    .hidden = size(config, {"hidden_size", "n_embd", "d_model", "n_embed", "dim"}),
                    .vocabulary = size(config, {"vocab_size", "padded_vocab_size"})};
  shape.heads = size(config, {"num_attention_heads", "n_head", "n_heads", "num_heads"}, shape.hidden);
  const bool oneKey =
      config.flagOr("multi_query", false) && !config.flagOr("new_decoder_architecture", false);
  const Json* kvHeads = config.findAny({"num_key_value_heads", "num_kv_heads"});
  shape.kvHeads = oneKey ? 1 : kvHeads != nullptr ? kvHeads->count(shape.heads) : shape.heads;
  shape.headSize =
      config.find("head_dim") != nullptr ? size(config, {"head_dim"}) : shape.hidden / shape.heads;
  const int positions =
      sizeOr(config, {"max_position_embeddings", "n_positions", "max_seq_len", "seq_length"}, 0);
  shape.sequence = sequence.value_or(positions > 0 ? std::min(positions, kLongestDefaultSequence) : 2048);

  // Configs do not say how the MLP is built. Models with RMS norms or SiLU gate it.
  const std::string activation =
      wordOf(config, {"hidden_act", "hidden_activation", "activation_function", "activation"});
  shape.gated = config.find("rms_norm_eps") != nullptr || activation == "silu" || activation.ends_with("glu");
  const bool relative = shape.gated || config.findAny({"rope_theta", "rope_parameters", "rotary_pct",
                                                       "rotary_dim", "alibi", "attn_config"}) != nullptr;
  shape.learnedPositions = relative ? 0 : positions;
  shape.causal = config.findAny({"type_vocab_size", "seq_classif_dropout"}) == nullptr ||
                 config.flagOr("is_decoder", false);
  shape.tied = config.flagOr("tie_word_embeddings", root.flagOr("tie_word_embeddings", true));
  const Json* dropout = config.findAny({"resid_pdrop", "hidden_dropout_prob", "hidden_dropout", "dropout"});
  shape.dropout = dropout != nullptr && dropout->nonNegative() > 0;
  shape.blocks = readBlocks(config, shape);
  return shape;
}

}  // namespace shardwright::planner
