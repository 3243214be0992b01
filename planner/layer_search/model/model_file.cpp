#include "planner/layer_search/model/model_file.h"

#include "planner/common/file_kind.h"
#include "planner/common/limits.h"
#include "support/error.h"
#include "support/text.h"

namespace shardwright::planner {
namespace {

constexpr int kMostOperators = 4096;  // of one kind in a layer

const std::vector<Json>& shortList(const Json& json, int most) {
  if (std::ssize(json.items()) > most) json.reject(cat("at most ", most, " entries"));
  return json.items();
}

TensorBytes readBytes(const Json& json) {
  return {json.at("whole").nonNegative(), json.at("split").nonNegative()};
}

Line readTime(const Json& json) {
  if (json.isObject()) return {json.at("fixed").nonNegative(), json.at("per_sample").positive()};
  std::vector<Point> points;
  for (const Json& reading : json.items())
    points.push_back({reading.at("samples").positive(), reading.at("seconds").positive()});
  if (points.empty()) json.reject("at least one reading");
  return fitCost(points);
}

LayerType readLayer(const Json& json) {
  LayerType layer{.name = printable(json.at("name").text()),
                  .parameters = json.at("parameters").nonNegative(),
                  .traffic = readBytes(json.at("traffic")),
                  .kernels = static_cast<int>(json.at("kernels").integer(0, kMostWidth)),
                  .saved = readBytes(json.at("saved")),
                  .inputBytes = json.at("input_bytes").nonNegative(),
                  .forwardSums = static_cast<int>(json.at("forward_sums").integer(0, kMostOperators)),
                  .backwardSums = static_cast<int>(json.at("backward_sums").integer(0, kMostOperators))};
  for (const Json& m : shortList(json.at("matmuls"), kMostOperators)) {
    layer.matmuls.push_back({m.at("rows").positive(), m.at("inner").positive(), m.at("columns").positive(),
                             m.at("count").positive()});
  }
  for (const Json& a : shortList(json.at("attentions"), kMostOperators)) {
    layer.attentions.push_back({a.at("heads").count(kMostWidth), a.at("kv_heads").count(kMostWidth),
                                a.at("head_size").positive(), a.at("queries").positive(),
                                a.at("keys").positive(), a.at("density").positive(), a.at("fused").flag()});
  }
  if (json.findAny({"forward_seconds", "backward_seconds"}) != nullptr) {
    layer.measured = {readTime(json.at("forward_seconds")), readTime(json.at("backward_seconds"))};
  }
  return layer;
}

Json layerToJson(const LayerType& layer) {
  const auto bytes = [](const TensorBytes& b) {
    return Json::object({{"whole", b.whole}, {"split", b.split}});
  };
  const auto time = [](const Line& l) {
    return Json::object({{"fixed", l.intercept}, {"per_sample", l.slope}});
  };
  Json matmuls = Json::list();
  for (const Matmul& m : layer.matmuls) {
    matmuls.push(
        Json::object({{"rows", m.rows}, {"inner", m.inner}, {"columns", m.columns}, {"count", m.count}}));
  }
  Json attentions = Json::list();
  for (const Attention& a : layer.attentions) {
    attentions.push(Json::object({{"heads", a.heads},
                                  {"kv_heads", a.kvHeads},
                                  {"head_size", a.headSize},
                                  {"queries", a.queries},
                                  {"keys", a.keys},
                                  {"density", a.density},
                                  {"fused", a.fused}}));
  }
  Json json = Json::object({{"name", layer.name},
                            {"parameters", layer.parameters},
                            {"matmuls", matmuls},
                            {"attentions", attentions},
                            {"traffic", bytes(layer.traffic)},
                            {"kernels", layer.kernels},
                            {"saved", bytes(layer.saved)},
                            {"input_bytes", layer.inputBytes},
                            {"forward_sums", layer.forwardSums},
                            {"backward_sums", layer.backwardSums}});
  if (layer.measured) {
    json.set("forward_seconds", time(layer.measured->forward))
        .set("backward_seconds", time(layer.measured->backward));
  }
  return json;
}

}  // namespace

Json modelToJson(const Model& model) {
  Json types = Json::list();
  for (const LayerType& type : model.types) types.push(layerToJson(type));
  Json layers = Json::list();
  for (const int type : model.layers) layers.push(type);
  return startFile(FileKind::kModelProfile,
                   {{"name", model.name},
                    {"precision", kPrecisionNames[static_cast<int>(model.precision)]},
                    {"sequence", model.sequence},
                    {"layers", layers},
                    {"types", types},
                    {"embedding", layerToJson(model.embedding)},
                    {"head", layerToJson(model.head)},
                    {"tied_parameters", model.tiedParameters}});
}

Model modelFromJson(const Json& json) {
  requireFormat(json, FileKind::kModelProfile);
  Model model{.name = printable(json.at("name").text()),
              .precision = static_cast<Precision>(json.at("precision").word(kPrecisionNames)),
              .sequence = json.at("sequence").count(kMostWidth),
              .embedding = readLayer(json.at("embedding")),
              .head = readLayer(json.at("head")),
              .tiedParameters = json.at("tied_parameters").nonNegative()};
  if (model.tiedParameters > std::min(model.embedding.parameters, model.head.parameters)) {
    json.at("tied_parameters").reject("no more than the embedding and the head each have");
  }
  for (const Json& type : shortList(json.at("types"), kMostLayers)) model.types.push_back(readLayer(type));
  if (model.types.empty()) json.at("types").reject("at least one layer type");
  for (const Json& type : shortList(json.at("layers"), kMostLayers)) {
    model.layers.push_back(static_cast<int>(type.integer(0, std::ssize(model.types) - 1)));
  }
  if (model.layers.empty()) json.at("layers").reject("at least one layer");
  return model;
}

}  // namespace shardwright::planner
