// Reading a `transformers` config.json, in which each family of models has its own names for the same sizes.

#include <algorithm>

#include "planner/common/file_kind.h"
#include "planner/layer_search/model/transformer.h"

namespace shardwright::planner {
namespace {

constexpr int kLongestDefaultSequence = 4096;
constexpr int kMostSharedExperts = 64;

using Keys = std::initializer_list<std::string_view>;

int sizeOr(const Json& config, Keys keys, int otherwise) {
  const Json* found = config.findAny(keys);
  return found == nullptr ? otherwise : found->count(kMostWidth, 0);
}

// The first key is the one to name if all are missing.
int size(const Json& config, Keys keys, int most = kMostWidth) {
  const Json* found = config.findAny(keys);
  return (found != nullptr ? *found : config.at(*keys.begin())).count(most);
}

std::string wordOf(const Json& config, Keys keys) {
  const Json* found = config.findAny(keys);
  return found != nullptr && found->isText() ? lower(found->text()) : "";
}

bool listHas(const Json* list, int value) {
  return list != nullptr &&
         std::ranges::any_of(list->items(), [&](const Json& item) { return item.number() == value; });
}

[[noreturn]] void refuse(const Json& key, std::string_view reason) {
  fail(key.where(), " ", reason, ". Run `shardwright profile model ", key.file(),
       "` and pass the file that it writes.");
}

// Shapes that a Block does not describe. Tracing the real module does.
void refuseOtherShapes(const Json& config) {
  constexpr std::string_view kReason = "shows that this is not a plain stack of self-attention blocks";
  if (config.flagOr("is_encoder_decoder", false)) refuse(config.at("is_encoder_decoder"), kReason);
  if (const Json* key = config.findAny({"kv_lora_rank", "state_size", "mamba_d_state", "linear_key_head_dim",
                                        "patch_size", "hidden_sizes", "conv_dim", "ffn_config"})) {
    refuse(*key, kReason);
  }
  if (sizeOr(config, {"hidden_size_per_layer_input"}, 0) > 0)
    refuse(config.at("hidden_size_per_layer_input"), kReason);
  if (const Json* kinds = config.find("layer_types")) {
    for (const Json& kind : kinds->items()) {
      const std::string word = lower(kind.text());
      if (!word.ends_with("attention") || word.starts_with("linear")) refuse(kind, kReason);
    }
  }
}

// Whether the name says that the value counts or sizes experts, and does not merely tune their routing.
bool namesExpertSize(const std::string& key) {
  const std::vector<std::string> words = split(key, '_');
  const auto hasAny = [&](Keys wanted) { return std::ranges::find_first_of(words, wanted) != words.end(); };
  return (key.find("expert") != std::string::npos || key.find("moe") != std::string::npos) &&
         hasAny({"num", "n", "count", "experts", "size", "sizes", "dim", "width", "rank", "k", "topk",
                 "layer", "layers", "every", "freq", "frequency", "interval", "period", "config"}) &&
         !hasAny({"group", "groups", "capacity", "parallel", "loss", "scale", "scaling", "factor", "eps"});
}

bool holdsSize(const Json& value) {
  if (value.isList()) return std::ranges::any_of(value.items(), holdsSize);
  if (value.isObject()) return std::ranges::any_of(value.members(), holdsSize);
  std::string text = value.isText() ? value.text() : value.dump();
  std::erase(text, '\n');
  return parseNumber(text).value_or(0) >= 1;
}

// Remembers which keys it has been asked for, since any other size of experts would go uncounted.
class ExpertKeys {
 public:
  explicit ExpertKeys(const Json& config) : config_(config) {}

  const Json* find(Keys keys) {
    known_.insert(known_.end(), keys);
    return config_.findAny(keys);
  }

  // A number may be written once for each layer.
  const Json* findNumber(Keys keys) {
    const Json* found = find(keys);
    if (found == nullptr || !found->isList() || found->items().empty()) return found;
    const Json& first = found->items().front();
    if (std::ranges::any_of(found->items(),
                            [&](const Json& item) { return item.number() != first.number(); }))
      refuse(*found, "differs between layers");
    return &first;
  }

  int sizeOr(Keys keys, int otherwise, int least = 0) {
    const Json* found = findNumber(keys);
    return found == nullptr ? otherwise : found->count(kMostWidth, least);
  }

  void refuseOthers() const {
    for (const Json& member : config_.members()) {
      const std::string key = lower(member.key());
      if (std::ranges::find(known_, key) == known_.end() && namesExpertSize(key) && holdsSize(member))
        refuse(member, "describes experts in a way that the planner cannot count");
    }
  }

 private:
  const Json& config_;
  std::vector<std::string_view> known_;
};

const Json* perLayer(const Json* list, int layers) {
  if (list != nullptr && std::ssize(list->items()) != layers)
    list->reject(cat(layers, " entries, one for each layer"));
  return list;
}

// Which layers have experts. A list of them overrides the rule that it was made from.
std::vector<bool> readRouted(ExpertKeys& keys, int layers) {
  const int first = keys.sizeOr(
      {"first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index"}, 0);
  const int last = keys.sizeOr({"moe_layer_end_index"}, -1, -1);
  const int step =
      std::max(1, keys.sizeOr({"decoder_sparse_step", "moe_layer_interval", "interleave_moe_layer_step"}, 1));
  const Json* kinds = perLayer(keys.find({"mlp_layer_types"}), layers);
  const Json* sparse = keys.find({"moe_layers"});
  const Json* dense = keys.find({"mlp_only_layers"});
  const Json* frequency = keys.find({"moe_layer_freq"});
  const auto isRouted = [&](int i) {
    if (kinds != nullptr) return lower(kinds->items()[i].text()) != "dense";
    if (sparse != nullptr) return listHas(sparse, i);
    if (frequency != nullptr && frequency->isList()) return perLayer(frequency, layers)->items()[i].flag();
    return i >= first && (last < 0 || i <= last) && (i + 1) % step == 0 && !listHas(dense, i) &&
           (frequency == nullptr || i % frequency->count(kMostLayers) == 0);
  };
  std::vector<bool> routed(layers);
  for (int i = 0; i < layers; ++i) routed[i] = isRouted(i);
  return routed;
}

std::vector<Block> readMlps(const Json& config, int layers, int ffn) {
  std::vector<Block> blocks(layers, Block{.ffn = ffn});
  if (!config.flagOr("is_moe", true) || !config.flagOr("enable_moe_block", true)) return blocks;
  if (const Json* key = config.find("is_moe")) refuse(*key, "turns on experts that may be no MLPs");

  ExpertKeys keys(config);
  Block sparse{
      .experts = keys.sizeOr({"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"}, 0)};
  const Json* active = keys.findNumber({"num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk"});
  sparse.expertFfn = keys.sizeOr({"moe_intermediate_size"}, ffn);
  // Configs that use these keys have one shared expert, unless they count them.
  const int implied = config.findAny({"intermediate_size_mlp", "moe_topk"}) != nullptr ? 1 : 0;
  const Json* shared = keys.findNumber(
      {"n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"});
  sparse.ffn = keys.sizeOr(
      {"shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"},
      (shared != nullptr ? shared->count(kMostSharedExperts, 0) : implied) * sparse.expertFfn);
  const std::vector<bool> routed = readRouted(keys, layers);
  keys.refuseOthers();
  if (sparse.experts == 0) return blocks;
  if (const Json* key = config.find("kv_channels")) refuse(*key, "shows that attention may have experts too");

  sparse.activeExperts =
      (active != nullptr ? *active : config.at("num_experts_per_tok")).count(sparse.experts);
  const Block dense{
      .ffn = sizeOr(config,
                    {"intermediate_size_mlp", "dense_intermediate_size", "first_dense_intermediate_size",
                     "prefix_dense_intermediate_size", "mlp_only_intermediate_size"},
                    ffn)};
  for (int i = 0; i < layers; ++i) blocks[i] = routed[i] ? sparse : dense;
  return blocks;
}

std::vector<Block> readBlocks(const Json& config, const Transformer& shape) {
  const int layers = size(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, kMostLayers);
  const Json* ratio = config.find("expansion_ratio");
  const int ffn =
      sizeOr(config, {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim"},
             shape.hidden * (ratio != nullptr ? ratio->count(64) : 4));
  const int window = config.flagOr("use_sliding_window", true) ? sizeOr(config, {"sliding_window"}, 0) : 0;
  const Json* kinds = perLayer(config.find("layer_types"), layers);

  std::vector<Block> blocks = readMlps(config, layers, ffn);
  for (int i = 0; i < layers; ++i) {
    const bool slides = kinds == nullptr || lower(kinds->items()[i].text()).starts_with("sliding");
    if (slides && window < shape.sequence) blocks[i].window = window;
  }
  return blocks;
}

}  // namespace

Transformer readTransformer(const Json& root, std::optional<int> sequence) {
  refuseOtherKinds(root, {FileKind::kConfig}, "a transformers config");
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
