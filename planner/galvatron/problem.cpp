#include "planner/galvatron/problem.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "planner/common/file_kind.h"
#include "support/files.h"

namespace shardwright::planner::galvatron {
namespace {

constexpr std::array<std::string_view, 3> kModes{"static", "batch", "sequence"};
constexpr int kDefaultBatch = 8;
constexpr int kDefaultGigabytes = 24;

Line readForward(const Json& profile, std::string_view type, ProfileMode mode, int sequence) {
  const std::string prefix = cat("layertype_", type, "_bsz");
  std::vector<Point> points;
  for (const Json& entry : profile.members()) {
    const auto numbers = numbersIn(entry.key(), prefix, "_seq");
    if (!numbers) continue;
    const auto [batch, length] = *numbers;
    if (mode == ProfileMode::kStatic) return {0, entry.positive()};
    if (mode == ProfileMode::kBatch && length == sequence)
      points.push_back({1.0 * batch, batch * entry.positive()});
    if (mode == ProfileMode::kSequence && batch == 1) points.push_back({1.0 * length, entry.positive()});
  }
  const bool parabola = mode == ProfileMode::kSequence && type != "other";
  const int needed = mode == ProfileMode::kStatic ? 1 : parabola ? 3 : 2;
  if (distinctX(points) < needed) {
    fail(profile.file(), ": time_profile_mode ", kModes[static_cast<int>(mode)], " needs ", needed,
         " or more keys '", prefix, mode == ProfileMode::kSequence ? "1" : "<b>", "_seq",
         mode == ProfileMode::kBatch ? cat(sequence) : "<s>", "', but there are ", distinctX(points),
         ". Add them, or change the mode.");
  }
  const Line line = mode == ProfileMode::kBatch
                        ? fitLine(points)
                        : Line{0, parabola ? fitParabolaAt(points, sequence) : fitLine(points)(sequence)};
  if (line.slope <= 0) {
    fail(profile.file(), ": the fit to the keys '", prefix, "...' gives no positive time at sequence length ",
         sequence, ". Profile nearer to that length.");
  }
  return line;
}

Timings readTimings(const Json& profile, std::string_view prefix) {
  Timings timings;
  for (const Json& entry : profile.members()) {
    if (const auto numbers = numbersIn(entry.key(), prefix, "_", "mb_time")) {
      timings[(*numbers)[0]].push_back({1.0 * (*numbers)[1], entry.positive()});
    }
  }
  return timings;
}

Flags readFlags(const Json& json) {
  constexpr std::array<std::string_view, 3> kPrecisions{"bf16", "fp16", "fp32"};
  constexpr std::array<std::string_view, 2> kMemoryModes{"static", "sequence"};
  // clang-format off
  json.refuseMisspelt({
      "time_profile_mode", "memory_profile_mode", "mixed_precision", "async_grad_reduce", "sequence_parallel",
      "global_memory_buffer", "fine_grained_mode", "pipeline_type", "default_dp_type", "disable_dp",
      "disable_tp", "disable_sp", "disable_cp", "disable_pp", "disable_ckpt", "disable_fsdp", "max_tp_deg",
      "disable_embedding_lmhead_tp", "disable_embedding_lmhead_sp", "max_sp_deg", "max_cp_deg", "max_pp_deg"});
  // clang-format on
  return {
      .timeMode = json.wordOrFirst<ProfileMode>("time_profile_mode", kModes),
      .memoryMode = json.wordOrFirst("memory_profile_mode", kMemoryModes) == 0 ? ProfileMode::kStatic
                                                                               : ProfileMode::kSequence,
      .fp32 = json.wordOrFirst("mixed_precision", kPrecisions) == 2,
      .asyncGradReduce = json.flagOr("async_grad_reduce", true),
      .sequenceParallel = json.flagOr("sequence_parallel", true),
      .globalBuffer = json.flagOr("global_memory_buffer", true),
      .fineGrained = json.flagOr("fine_grained_mode", true),
  };
}

void readBatches(const Json& json, Space& space) {
  json.refuseMisspelt({"settle_chunk", "settle_bsz", "bsz_scale", "min_bsz", "max_bsz"});
  if (const Json* chunks = json.find("settle_chunk"); chunks != nullptr && chunks->number() != -1)
    space.microBatches = chunks->count(kMostBatch);
  if (const Json* settled = json.find("settle_bsz"); settled != nullptr && settled->number() > 0) {
    space.leastBatch = space.mostBatch = settled->count(kMostBatch);
    return;
  }
  const int step = json.countOr("bsz_scale", kMostBatch, kDefaultBatch);
  const int least = std::max(json.countOr("min_bsz", kMostBatch, kDefaultBatch), step);
  const int64_t largest = std::min<int64_t>(kMostBatch, least + int64_t{step} * kMostBatches);
  const bool byDefault = json.find("max_bsz") == nullptr && least <= kDefaultBatch;
  const int64_t most = byDefault ? kDefaultBatch : json.at("max_bsz").integer(least, largest);
  space.leastBatch = least;
  space.mostBatch = static_cast<int>(most - (most - least) % step);
  space.batchStep = step;
}

Space readSpace(const Json& json, int ranks, bool sequenceParallel) {
  const auto allowed = [&](std::string_view kind) {
    return !json.flagOr(cat("disable_", kind), kind == "cp");
  };
  const auto limit = [&](std::string_view kind) {
    const Json* degree = json.find(cat("max_", kind, "_deg"));
    return degree == nullptr ? 8 : degree->number() == -1 ? kMostRanks : degree->count(kMostRanks);
  };
  const auto most = [&](std::string_view kind) { return allowed(kind) ? limit(kind) : 1; };
  Space space{.ranks = ranks,
              .maxData = allowed("dp") ? kMostRanks : 1,
              .maxTensor = most("tp"),
              // max_tp_deg caps Ulysses too, even with tensor parallelism disabled.
              .maxUlysses = std::min(most("sp"), limit("tp")),
              .maxContext = most("cp"),
              .maxStages = most("pp"),
              .schedules = {json.wordOrFirst<Schedule>("pipeline_type", kPipelineTypes)},
              .shardings = {json.wordOrFirst<Sharding>("default_dp_type", std::span(kDataTypes).first(2))},
              .recomputes = {Recompute::kNone},
              .sequenceParallel = sequenceParallel,
              .tensorWithUlysses = false,
              .embeddingTensor = allowed("embedding_lmhead_tp") && sequenceParallel,
              .embeddingUlysses = allowed("embedding_lmhead_sp")};
  if (allowed("fsdp")) space.shardings.push_back(Sharding::kZero3);
  if (allowed("ckpt")) space.recomputes.push_back(Recompute::kFull);
  return space;
}

struct Lengths {
  const Json* shortest;
  const Json* longest;
  double scale;  // from the longest to the problem's length
};

Lengths lengthsOf(const Problem& problem, std::string_view name) {
  const Json& table = problem.memory.at(cat(name, problem.flags.sequenceParallel ? "_sp" : ""));
  if (problem.flags.memoryMode == ProfileMode::kStatic || table.members().empty()) {
    const Json* entry = &table.at(cat(problem.sequence));
    return {entry, entry, 1};
  }
  const auto length = [](const Json& entry) {
    const double value = parseNumber(entry.key()).value_or(0);
    if (value < 1) fail(entry.where(), " is not a sequence length. Remove it.");
    return value;
  };
  const auto [shortest, longest] = std::ranges::minmax_element(table.members(), {}, length);
  return {&*shortest, &*longest, problem.sequence / length(*longest)};
}

}  // namespace

std::optional<std::array<int, 2>> numbersIn(const std::string& key, std::string_view before,
                                            std::string_view between, std::string_view after) {
  const std::string lowered = lower(key);
  std::string_view rest = lowered;
  std::array<int, 2> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) {
    const std::string_view word = i == 0 ? before : between;
    if (!rest.starts_with(word)) return std::nullopt;
    const auto [end, error] = std::from_chars(rest.begin() + word.size(), rest.end(), numbers[i]);
    if (error != std::errc() || numbers[i] < 0) return std::nullopt;
    rest = {end, rest.end()};
  }
  return rest == after ? std::optional(numbers) : std::nullopt;
}

LayerMemory Problem::layerMemory() const {
  const Lengths lengths = lengthsOf(*this, "layertype_0");
  const Json& activations = lengths.longest->at("tp_activation_per_bsz_dict");
  return {lengths.shortest->at("parameter_size").positive(),
          {&activations, lengths.scale},
          activations.at("checkpoint").nonNegative() * lengths.scale};
}

OtherMemory Problem::otherMemory(End end) const {
  constexpr std::array<std::string_view, 3> kTables{"off", "on_first", "on_last"};
  const Lengths lengths = lengthsOf(*this, cat("other_memory_pp_", kTables[static_cast<int>(end)]));
  return {{&lengths.longest->at("model_states"), 1}, {&lengths.longest->at("activation"), lengths.scale}};
}

Problem readProblem(const Json& json) {
  refuseOtherKinds(json, {FileKind::kGalvatronProblem}, "a search problem with Galvatron's profiles");
  const Json& model = json.at("model");
  json.refuseMisspelt({"memory_constraint_gb", "num_nodes", "num_gpus_per_node", "flags", "batch"});
  const auto givenOr = [&](std::string_view key, const Json& otherwise) {
    return json.find(key) != nullptr ? json.at(key) : otherwise;
  };
  const Json gigabytes = givenOr("memory_constraint_gb", kDefaultGigabytes);
  const Json flags = givenOr("flags", Json::object());
  const bool hasUnit = gigabytes.isText() && !parseNumber(gigabytes.text());
  Problem problem{.layers = model.at("num_layers").count(kMostLayers),
                  .hidden = model.at("hidden_size").count(kMostWidth),
                  .sequence = model.at("seq_length").count(kMostWidth),
                  .memoryBytes = parseBytes(hasUnit ? gigabytes.text() : cat(gigabytes.positive(), "g"),
                                            gigabytes.where()),
                  .flags = readFlags(flags)};
  const int nodes = json.countOr("num_nodes", kMostRanks, 1);
  problem.gpusPerNode = givenOr("num_gpus_per_node", 8).count(kMostRanks / nodes);
  problem.space = readSpace(flags, nodes * problem.gpusPerNode, problem.flags.sequenceParallel);
  readBatches(givenOr("batch", Json::object()), problem.space);

  const auto profile = [&](std::string_view name) {
    const Json& path = json.at("profiles").at(name);
    try {
      return Json::read(besideFile(json.file(), path.text()));
    } catch (const Error& error) {
      fail(error.what(), " (Named by ", path.where(), ".)");
    }
  };
  const Json computation = profile("computation");
  problem.layerForwardMs = readForward(computation, "0", problem.flags.timeMode, problem.sequence);
  problem.otherForwardMs = readForward(computation, "other", problem.flags.timeMode, problem.sequence);
  problem.memory = profile("memory");
  problem.allReduce = profile("allreduce");
  problem.pointToPoint = profile("p2p");
  for (const Json* table : {&problem.allReduce, &problem.pointToPoint}) {
    for (const Json& entry : table->members()) {
      if (lower(entry.key()).find("_size_") != std::string::npos) entry.positive();
    }
  }
  problem.collectiveTimes = profile("sp_time");
  problem.allReduceMs = readTimings(problem.collectiveTimes, "allreduce_size_");
  problem.allToAllMs = readTimings(problem.collectiveTimes, "all2all_size_");
  const Json overlap = profile("overlap");
  problem.overlap = overlap.at("overlap_coe").positive();
  if (problem.overlap < 1) overlap.at("overlap_coe").reject("a slowdown of at least 1");
  return problem;
}

}  // namespace shardwright::planner::galvatron
