#include "planner/common/file_kind.h"

#include <array>

namespace shardwright::planner {
namespace {

constexpr int kFileVersion = 1;

struct KindFacts {
  std::string_view format;
  std::string_view name;
  std::string_view use;
};

constexpr std::string_view kLayerPlanUse =
    "Apply it to a model with sw.import_plan, or price it with `shardwright estimate MODEL --plan FILE`";
constexpr std::string_view kModelUse = "Find a plan for it with `shardwright search FILE`";

// In the order of FileKind.
constexpr std::array<KindFacts, static_cast<size_t>(FileKind::kUnknown)> kKindFacts{{
    {"shardwright-plan", "a layer plan from `shardwright search`", kLayerPlanUse},
    {"shardwright-model-plan", "a model plan from sw.plan",
     "Open it with sw.Plan.load and print it to see its predictions. To price other placements, pin them in "
     "sw.plan"},
    {"shardwright-hardware", "a hardware profile", "Pass it with --hardware, or to sw.plan as hardware="},
    {"shardwright-model", "a model profile", kModelUse},
    {"", "a layer plan in Galvatron's format", kLayerPlanUse},
    {"", "a search problem with Galvatron's profiles", kModelUse},
    {"", "a transformers config", kModelUse},
    {"", "a description of a run", "Price it with `shardwright estimate FILE`"},
}};

const KindFacts& factsOf(FileKind kind) { return kKindFacts.at(static_cast<size_t>(kind)); }

}  // namespace

FileKind kindOf(const Json& json) {
  if (const Json* format = json.find("format"); format != nullptr && format->isText()) {
    for (size_t k = 0; k < kKindFacts.size() && !kKindFacts[k].format.empty(); ++k)
      if (spelling(format->text()) == spelling(kKindFacts[k].format)) return static_cast<FileKind>(k);
  }
  if (json.findAny({"pp_deg", "tp_sizes_enc"}) != nullptr) return FileKind::kGalvatronPlan;
  if (json.findAny({"profiles", "memory_constraint_gb", "flags"}) != nullptr)
    return FileKind::kGalvatronProblem;
  if (json.find("model_type") != nullptr) return FileKind::kConfig;
  if (json.find("hidden") != nullptr && json.find("seq") != nullptr) return FileKind::kRun;
  return FileKind::kUnknown;
}

void refuseOtherKinds(const Json& json, std::initializer_list<FileKind> kinds, std::string_view wanted) {
  const FileKind kind = kindOf(json);
  if (kind == FileKind::kUnknown || has(kinds, kind)) return;
  fail(json.file(), " is ", factsOf(kind).name, ", not ", wanted, ". ", factsOf(kind).use, ".");
}

void requireFormat(const Json& json, FileKind kind) {
  refuseOtherKinds(json, {kind}, factsOf(kind).name);
  if (kindOf(json) != kind) json.at("format").reject(inQuotes(factsOf(kind).format));
  const Json& version = json.at("version");
  if (const int number = version.count(1U << 30U); number > kFileVersion) {
    fail(version.where(), " is ", number, ", but this release reads up to ", kFileVersion,
         ". Upgrade shardwright.");
  }
}

Json startFile(FileKind kind, std::initializer_list<Json::Member> members) {
  Json json = Json::object({{"format", factsOf(kind).format}, {"version", kFileVersion}});
  for (const auto& [key, value] : members) json.set(key, value);
  return json;
}

}  // namespace shardwright::planner
