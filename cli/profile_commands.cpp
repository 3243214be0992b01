#include <algorithm>
#include <cstdlib>

#include "cli/commands.h"
#include "cli/inputs.h"
#include "cli/process.h"
#include "cli/report.h"
#include "planner/common/hardware_file.h"
#include "planner/common/hardware_fit.h"
#include "planner/galvatron/convert.h"
#include "planner/layer_search/model/model_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace shardwright::cli {

using namespace planner;

namespace {

constexpr int64_t kLeastMessage = 64 * 1024;
constexpr int kMostLocalRanks = 256;

CommandSpec hardwareSpec() {
  return {
      "profile hardware",
      "",
      "Measures collectives, matrix products and their overlap. On a cluster, start it on every node with\n"
      "  torchrun --nnodes N --nproc-per-node G ... --no-python shardwright profile hardware",
      {{"ranks", "N", "start N ranks on this machine, in place of torchrun"},
       {"backend", "WORD", "nccl or gloo (default: nccl if there is a GPU)"},
       {"max-size", "SIZE", "the largest message (default: 1 GiB on nccl, 32 MiB on gloo)"},
       {"samples", "N", "readings of each figure (default: 15)"},
       {"timeout", "SECONDS", "how long to wait for another rank (default: 300)"},
       {"output", "PATH", "default: hardware.json; for Galvatron's files, the folder hardware_configs"},
       {"format", "WORD", "shardwright (default) or galvatron"}}};
}

CommandSpec modelSpec() {
  return {
      "profile model",
      "MODEL",
      "Finds a model's layer types and the time and memory of each. MODEL is a transformers config.json, or\n"
      "FILE.py:FUNCTION or MODULE:FUNCTION, where the function returns a module and one batch of its inputs.",
      {{"device", "WORD",
        "measure on cuda or cpu, or derive from shapes with none (default: cuda, else none)"},
       {"sequence", "N", "tokens per sample, for a config (default: its limit, at most 4096)"},
       {"precision", "WORD", "bf16 (default), fp16, amp_bf16, amp_fp16 or fp32"},
       {"samples", "N", "readings of each time (default: 7)"},
       {"output", "FILE", "default: model.json"}}};
}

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
                      rate(trafficShare(curve.kind, curve.group.size) / curve.fit.slope, "B"),
                      fixed(100 * spreads[spreads.size() / 2], 0) + "%",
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

Json wordOrNull(Options& options, const std::string& name, std::span<const std::string_view> words) {
  const std::optional<int> chosen = options.word(name, words);
  return chosen ? Json(words[*chosen]) : Json();
}

}  // namespace

int profileHardwareCommand(Arguments arguments) {
  constexpr std::array<std::string_view, 2> kBackends{"nccl", "gloo"};
  Options options(hardwareSpec(), arguments);
  const bool galvatronFiles = options.word("format", kFormatNames) == 1;
  const std::string output =
      options.text("output").value_or(galvatronFiles ? "hardware_configs" : "hardware.json");
  const std::optional<int64_t> largest = options.bytes("max-size");
  if (largest && *largest < kLeastMessage)
    fail("--max-size is ", formatBytes(1.0 * *largest), "; a fit needs at least 64 KiB.");
  const Json request = Json::object({{"backend", wordOrNull(options, "backend", kBackends)},
                                     {"max_bytes", largest ? Json(*largest) : Json()},
                                     {"samples", options.count("samples", 1000).value_or(15)},
                                     {"timeout", options.count("timeout", 86400).value_or(300)}});
  // Only the first node writes, and the others may not see its folders.
  if (const char* node = std::getenv("GROUP_RANK"); node == nullptr || std::string_view(node) == "0") {
    if (galvatronFiles) makeFolder(output);
    requireWritable(galvatronFiles ? output + "/overlap_coefficient.json" : output);
  }
  const std::optional<int> ranks = options.count("ranks", kMostLocalRanks);
  if (const char* world = std::getenv("WORLD_SIZE"); world == nullptr) {
    arguments.insert(arguments.begin(), {"profile", "hardware"});
    if (ranks > 1) becomeTorchrun(*ranks, arguments);
  } else if (ranks && cat(*ranks) != world) {
    fail("--ranks is ", *ranks, ", but the launcher started ", inQuotes(world),
         ". Leave it out under torchrun.");
  }

  const PythonReply reply = askPython("shardwright_cli.hardware", request);
  if (!reply.json) return reply.status;
  const Hardware hardware = fitHardware(*reply.json);
  print(reportHardware(hardware) + "\n");
  const auto mostlyLatency = [](const Curve& c) { return c.samples.back().y < 3 * c.samples.front().y; };
  if (std::ranges::any_of(hardware.curves, mostlyLatency))
    warn("latency outweighs the largest messages, so the bandwidths are uncertain. Raise --max-size.");
  std::map<std::string, Json> files{{"", hardwareToJson(hardware)}};
  if (galvatronFiles) files = galvatron::hardwareFiles(hardware);
  for (const auto& [name, json] : files) {
    const std::string path = name.empty() ? output : cat(output, "/", name);
    writeAtomically(path, json.dump());
    print(cat("Wrote ", printable(path), "\n"));
  }
  return 0;
}

int profileModelCommand(Arguments arguments) {
  constexpr std::array<std::string_view, 3> kDevices{"cuda", "cpu", "none"};
  Options options(modelSpec(), std::move(arguments));
  const std::string& source = options.operand();
  Json request =
      Json::object({{"device", wordOrNull(options, "device", kDevices)},
                    {"precision", kPrecisionNames[options.word("precision", kPrecisionNames).value_or(0)]},
                    {"samples", options.count("samples", 1000).value_or(7)}});
  std::string input = source.substr(0, source.rfind(':'));
  if (input == source || lower(source).ends_with(".json") || isFolder(source)) {
    const Json config = readOperand(source);
    const std::optional<int> sequence = options.count("sequence", kMostWidth);
    if (const Json* layers = config.findAny({"num_hidden_layers", "n_layer", "num_layers"}))
      layers->count(kMostLayers);
    input = config.file();
    request.set("config", config).set("model_type", lower(trim(config.at("model_type").text())));
    request.set("sequence", sequence ? Json(*sequence) : Json());
  }
  request.set("source", request.find("config") != nullptr ? input : source);
  const std::string output = options.text("output").value_or("model.json");
  requireOutput(output, {input});
  options.requireAllUsed("on a module, whose inputs give it");

  const PythonReply reply = askPython("shardwright_cli.model", request);
  if (!reply.json) return reply.status;
  const Model model = modelFromJson(*reply.json);
  writeAtomically(output, modelToJson(model).dump());
  print(cat(reportModel(model), "\nWrote ", printable(output), "\n"));
  return 0;
}

}  // namespace shardwright::cli
