// What `shardwright profile` calls to check its inputs, and to fit, store and report its readings.
#include <torch/library.h>

#include "planner/common/hardware.h"
#include "planner/galvatron/problem.h"
#include "planner/layer_search/model/model.h"
#include "support/files.h"

// Beside the planner's names rather than the plugin's, of which it needs none.
namespace shardwright::planner {
namespace {

std::string rate(double perSecond, std::string_view unit) {
  const bool tera = perSecond >= 1e12;
  return cat(fixed(perSecond / (tera ? 1e12 : 1e9), 2), tera ? " T" : " G", unit, "/s");
}

std::string reportHardware(const Hardware& hardware) {
  const Table device{{"matrix products, half precision", rate(hardware.halfFlops, "FLOP")},
                     {"matrix products, single precision", rate(hardware.singleFlops, "FLOP")},
                     {"memory", rate(hardware.memoryBandwidth, "B")},
                     {"kernel launch", formatSeconds(hardware.kernelLatency)},
                     {"slowdown under overlap", fixed(hardware.overlapSlowdown, 2)}};
  Table curves{
      {"collective", "ranks", "stride", "latency", "bus bandwidth", "median spread", "worst spread"}};
  for (const Curve& curve : hardware.curves) {
    std::vector<double> spreads = curve.spreads;
    std::ranges::sort(spreads);
    curves.push_back({cat(kCollectiveNames[static_cast<int>(curve.kind)]), cat(curve.group.size),
                      cat(curve.group.stride), formatSeconds(curve.fit.intercept),
                      rate(curve.bandwidth(), "B"), fixed(100 * spreads[spreads.size() / 2], 0) + "%",
                      fixed(100 * spreads.back(), 0) + "%"});
  }
  return cat(summarize(hardware, hardware.ranks), "\n", formatTable(device, "lr"),
             hardware.curves.empty() ? "" : "\n" + formatTable(curves, "lrrrrrr"));
}

std::string reportModel(const Model& model) {
  Table rows{{"per sample", "layers", "parameters", "GFLOP", "saved", "forward", "backward"}};
  const auto add = [&](const LayerType& type, int64_t count) {
    double flops = 0;
    for (const Matmul& m : type.matmuls) flops += m.flops();
    for (const Attention& a : type.attentions) flops += a.flops();
    rows.push_back({type.name, cat(count), fixed(type.parameters, 0), fixed(flops / 1e9, 3),
                    formatBytes(type.saved.whole + type.saved.split),
                    type.measured ? formatSeconds(type.measured->forward(1)) : "from shapes",
                    type.measured ? formatSeconds(type.measured->backward(1)) : "from shapes"});
  };
  add(model.embedding, 1);
  for (int type = 0; type < std::ssize(model.types); ++type)
    add(model.types[type], std::ranges::count(model.layers, type));
  add(model.head, 1);
  return cat(summarize(model), "\n", formatTable(rows, "lrrrrrr"));
}

// The report, and the warnings.
std::tuple<std::string, std::vector<std::string>> storeHardware(const std::string& readings,
                                                                const std::string& output,
                                                                bool forGalvatron) {
  const Hardware hardware = fitHardware(Json::parse(readings, "the profiler's readings"));
  std::string report = reportHardware(hardware);
  std::map<std::string, Json> files{{"", hardwareToJson(hardware)}};
  if (forGalvatron) files = galvatron::hardwareFiles(hardware);
  for (const auto& [name, json] : files) {
    const std::string path = name.empty() ? output : cat(output, "/", name);
    writeAtomically(path, json.dump());
    report += cat("\nWrote ", printable(path));
  }
  std::vector<std::string> warnings;
  const auto mostlyLatency = [](const Curve& c) { return c.samples.back().y < 3 * c.samples.front().y; };
  if (std::ranges::any_of(hardware.curves, mostlyLatency)) {
    warnings.emplace_back(
        "latency outweighs the largest messages, so the bandwidths are uncertain. Raise --max-size.");
  }
  return {report, warnings};
}

std::string storeModel(const std::string& readings, const std::string& output) {
  const Model model = modelFromJson(Json::parse(readings, "the profiler's readings"));
  writeAtomically(output, modelToJson(model).dump());
  return cat(reportModel(model), "\nWrote ", printable(output));
}

// The file that was read, its content as plain JSON, and its model type.
std::tuple<std::string, std::string, std::string> readConfig(const std::string& path) {
  const Json config = Json::read(fileOrInFolder(path, "config.json"));
  if (const Json* layers = config.findAny({"num_hidden_layers", "n_layer", "num_layers"}))
    layers->count(kMostLayers);
  return {config.file(), config.dump(), lower(trim(config.at("model_type").text()))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  // It does nothing but show up in a captured step; see LayerTally.
  m.def("note_saved(Tensor tensor) -> ()",
        torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, [](const at::Tensor&) {}));
  m.def("check_output(str path, str input) -> ()", requireWritable);
  m.def("read_config(str path) -> (str, str, str)", readConfig);
  m.def("store_hardware_profile(str readings, str output, bool galvatron) -> (str, str[])", storeHardware);
  m.def("store_model_profile(str profile, str output) -> str", storeModel);
}

}  // namespace shardwright::planner
